"""A pipeline that sets the fields which its operators add on the stored items, instead of copying those."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, cast

from rollq.consumers.batch import AsyncBatch
from rollq.items.experience import CONTAINERS, Experience
from rollq.items.records import NEVER_LATE
from rollq.pipeline.callers import Caller
from rollq.pipeline.flow import Flow, Work
from rollq.pipeline.operators.base import Operator, refuse
from rollq.pipeline.operators.groups import flat

log = logging.getLogger(__name__)

_BUILT_IN = [one.name for one in dataclasses.fields(Experience) if one.name not in ("fields", "_partial")]
_USE_AN_OUTPUT = "give the stage an output instead of a reader"


class Annotating(Flow):
    """Takes batches of a reader."""

    def __init__(self, call: Caller, buffer: str, operators: Sequence[Operator]) -> None:
        super().__init__(call, buffer, operators)
        self._warned: set[str] = set()

    async def _store(self, work: Work) -> None:
        batch = cast(AsyncBatch, work.given)
        results = _by_original(work)
        # A trainer compares the members of a group, and would wait for one that never gets its fields.
        dropped = flat(group for group in batch.groups if not all(one in results for one in group))
        for one in dropped:
            results.pop(one, None)
        changes = [_changes(one, results[one]) if one in results else {} for one in batch]
        # Dropping comes first: a crash in between must not leave a trainer with half of a verdict.
        if dropped:
            await batch.drop(dropped)
        if names := dict.fromkeys(name for fields in changes for name in fields):
            await batch.set(**{name: [fields.get(name) for fields in changes] for name in names})
        for one, fields in zip(batch, changes, strict=True):
            self._note_losses(fields.keys() & _fields(one).keys())
        work.metrics |= {"experience_count": len(results), "dropped_count": len(dropped)}

    def _note_losses(self, names: set[str]) -> None:
        """The buffer refuses to change a written field. A late one may be a dead stage's, and just stays."""
        for name in sorted(names - self._warned):
            self._warned.add(name)
            log.warning("an operator changed %r, which had been set before; the first value stays", name)


def _by_original(work: Work) -> dict[Experience, Experience]:
    """What became of each stored item. An operator may return a new object, which is known by its uid."""
    by_uid: dict[tuple[str | None, str], list[Experience]] = {}
    for one in work.given:
        by_uid.setdefault((one.source, one.eid.uid), []).append(one)
    results = {}
    for result in flat(work.layers):
        known = work.originals.get(result)
        match [known] if known else by_uid.get((result.source, result.eid.uid)):
            case [original] if original not in results:
                results[original] = result
            case _:
                raise refuse(result, f"was added by an operator, but only fields can be; {_USE_AN_OUTPUT}")
    return results


def _changes(stored: Experience, result: Experience) -> dict[str, Any]:
    """The fields that the operators gave an item."""
    before, after = _fields(stored), _fields(result)
    changed = [name for name in before | after if not _same(before.get(name), after.get(name))]
    for name in changed:
        if name in NEVER_LATE or name not in after:
            raise refuse(
                stored,
                f"had its {name!r} changed by an operator, but a stored field cannot change; put the new "
                f"value under another name in experience.fields, or {_USE_AN_OUTPUT}",
            )
    return {name: after[name] for name in changed}


def _fields(experience: Experience) -> dict[str, Any]:
    """The fields that have a value. Custom and built-in ones share one namespace."""
    values = {name: getattr(experience, name) for name in _BUILT_IN} | (experience.fields or {})
    return {name: one for name, one in values.items() if one is not None and (name not in CONTAINERS or one)}


def _same(old: Any, new: Any) -> bool:
    if old is new or old is None or new is None:
        return old is new
    old, new = (one.tolist() if hasattr(one, "tolist") else one for one in (old, new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    # NaN differs from itself.
    return bool(old == new or (old != old and new != new))
