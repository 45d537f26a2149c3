"""One rollout sample."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, Self

import numpy as np

from rollq.core.checks import check_int
from rollq.core.errors import InvalidInput
from rollq.items.arrays import from_list
from rollq.items.eid import EID
from rollq.items.extending import extended
from rollq.items.fields import TENSOR_FIELDS, Document, check_custom_names, map_inputs, to_array
from rollq.items.tensors import Tensor, find_torch, from_array, full_mask
from rollq.items.values import Misfit, is_tensor

# These are never None.
CONTAINERS = {"info": dict, "metrics": dict, "custom_fields": list, "fields": dict}


def _float32() -> Any:
    torch = find_torch()
    return torch.float32 if torch else np.dtype("float32")


@dataclass(frozen=True)
class CustomField:
    """Asks `collate` to gather `info[source_field]` into a tensor named `destination_field`."""

    source_field: str
    destination_field: str
    data_type: Any = field(default_factory=_float32)
    """A dtype of torch or numpy, or the name of one."""

    @property
    def dtype_name(self) -> str:
        dtype = self.data_type
        return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


@dataclass(kw_only=True, eq=False)
class Experience:
    """Tokens with what was learned about them. Tensor fields also take numpy arrays and lists.

    `tokens` holds the prompt and then the response; the per-token fields cover the response. With
    `chosen` and `rejected` the experience is a preference pair, and `tokens` is the prompt alone.

    Tensor fields hold torch tensors, or numpy arrays where torch is not installed.
    """

    tokens: Tensor
    eid: EID = field(default_factory=EID)
    prompt_length: int = 1
    logprobs: Tensor | None = None
    action_mask: Tensor | None = None
    reward: float | None = None
    priority: float | None = None
    token_level_reward: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    chosen: Tensor | None = None
    rejected: Tensor | None = None
    routed_experts: Tensor | None = None
    multi_modal_inputs: dict[str, Any] | None = None
    """What a processor returned. Each value is a tensor, a list of tensors of any sizes, or None."""
    truncate_status: str | None = None
    prompt_text: str | None = None
    response_text: str | None = None
    info: dict[Any, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    chosen_messages: list[Any] | None = None
    rejected_messages: list[Any] | None = None
    custom_fields: list[CustomField] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    """Fields of your own. They take what `info` takes, but can be required and downloaded one by one."""
    source: str | None = None
    """Where it came from, such as an environment."""
    _partial: bool = field(default=False, repr=False)
    """Whether it was read with only some of its fields. Being a field, it survives every kind of copy."""

    def __post_init__(self) -> None:
        values, torch = vars(self), find_torch()
        ready = torch.Tensor if torch else np.ndarray
        for name in TENSOR_FIELDS:
            value = values.get(name)
            if value is not None and not isinstance(value, ready):
                try:
                    values[name] = _convert(value, name, torch)
                except InvalidInput as error:
                    raise Misfit.within(name, error) from None
        if self.tokens is None and not self._partial:
            raise InvalidInput("tokens is missing")
        if not isinstance(self.eid, EID):
            values["eid"] = _as_eid(self.eid)
        for name, empty in CONTAINERS.items():
            if values[name] is None:
                values[name] = empty()
        if self.fields:
            if not isinstance(self.fields, Mapping):
                raise InvalidInput(f"fields must be a dict, not {type(self.fields).__name__}")
            check_custom_names(self.fields)
        _complete(values, torch, derive=not self._partial)

    def extend(
        self,
        tokens: Any,
        *,
        logprobs: Any = None,
        action_mask: Any = None,
        model_version: int | None = None,
        per_token: Mapping[str, Any] | None = None,
    ) -> Self:
        """This rollout with `tokens` added to its response, as a new experience with a suffix of its own.

        `logprobs`, `action_mask` and each entry of `per_token` cover the new tokens only; one number stands
        for all of them. A tool's output takes `action_mask=False`, and needs no `logprobs`.

        `fields["versions"]` has the model version of each token of the response, and `info["model_version"]`
        the oldest of them. What was said of the shorter response is left behind: `reward`, `response_text`
        and, unless `per_token` continues them, `advantages`, `returns` and `teacher_logprobs`.
        """
        given = {"logprobs": logprobs, **(per_token or {})}
        longer = copy.copy(self)
        vars(longer).update(extended(vars(self), tokens, action_mask, model_version, given))
        return longer


def _complete(values: Document, torch: Any, *, derive: bool) -> None:
    """`derive` fills in what follows from the other fields, which would be a guess if some were left out."""
    get = values.get
    if get("multi_modal_inputs") is not None:
        values["multi_modal_inputs"] = convert_inputs(values["multi_modal_inputs"], torch)
    if not derive or get("tokens") is None:
        return
    if get("chosen") is not None and get("rejected") is not None:
        values["prompt_length"] = math.prod(values["tokens"].shape)
    elif get("action_mask") is None:
        shape, prompt = values["tokens"].shape, check_int(get("prompt_length", 1), "prompt_length", low=0)
        response, usable = (shape[0] if shape else 1) - prompt, get("truncate_status") != "prompt_truncated"
        values["action_mask"] = full_mask(max(response, 0), usable, torch)


# The part of the constructor that only sets the fields, with their defaults.
_set_fields: Any = make_dataclass(
    "Fields", [(one.name, Any, copy.copy(one)) for one in fields(Experience)], kw_only=True
).__init__  # type: ignore[misc]


def assemble(document: Document, torch: Any, only: Collection[str] | None = None) -> Experience:
    """An experience of decoded fields, which were `only` those asked for. Arrays stay arrays."""
    experience = Experience.__new__(Experience)
    _complete(document, torch, derive=only is None or ("tokens" in only and "action_mask" in only))
    document.setdefault("tokens", None)
    _set_fields(experience, **document, _partial=only is not None)
    return experience


def convert_inputs(inputs: Mapping[Any, Any], torch: Any) -> dict[Any, Any]:
    """`multi_modal_inputs` made of tensors or, if `torch` is None, of tensors and arrays."""
    return map_inputs(inputs, lambda value: _convert(value, "multi_modal_inputs", torch))


def _convert(value: Any, name: str, torch: Any) -> Any:
    if is_tensor(value):
        return value
    array = to_array(value, name)
    return from_array(array, copy=isinstance(value, np.ndarray)) if torch else array


def as_tensor(value: Any, list_dtype: str | None, name: str) -> Tensor:
    """Needs torch."""
    tensor: Tensor = value
    try:
        if isinstance(value, np.ndarray):
            tensor = from_array(value)
        elif not is_tensor(value):
            tensor = from_array(from_list(value, list_dtype), copy=False)
    except InvalidInput as error:
        raise Misfit.within(name, error) from None
    return tensor


def _as_eid(value: object) -> EID:
    if value is None:
        return EID()
    if isinstance(value, Mapping) and value.keys() <= EID.__dataclass_fields__.keys():
        return EID(**value)
    raise InvalidInput("eid must be an EID, or a dict of its fields")
