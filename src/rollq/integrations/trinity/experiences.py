"""Trinity-RFT's experiences to rollq's and back. The two classes name their fields alike."""

import dataclasses
from typing import Any

from trinity.common import experience as trinity

from rollq import EID, CustomField, Experience
from rollq.integrations.storable import Converter

_SHARED = [
    field.name
    for field in dataclasses.fields(trinity.Experience)
    if field.name not in ("eid", "custom_fields")
]


def to_rollq(experience: Any, convert: Converter) -> Experience:
    fields = {name: convert(getattr(experience, name), name) for name in _SHARED}
    return Experience(
        **fields,
        eid=EID(**convert(vars(experience.eid), "eid")),
        custom_fields=[CustomField(**vars(field)) for field in experience.custom_fields or []],
    )


def to_trinity(experience: Experience) -> Any:
    return trinity.Experience(
        **{name: getattr(experience, name) for name in _SHARED},
        eid=trinity.EID(**vars(experience.eid)),
        custom_fields=[trinity.CustomField(**vars(field)) for field in experience.custom_fields],
    )
