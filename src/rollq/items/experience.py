"""One rollout sample."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollq.core.checks import check_int
from rollq.core.errors import InvalidInput
from rollq.items.arrays import from_list
from rollq.items.eid import EID
from rollq.items.records import TENSOR_FIELDS
from rollq.items.values import Misfit

try:
    import torch
    from torch import Tensor
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "experiences need torch: install rollq's extra [torch]", name="torch"
    ) from error


@dataclass(frozen=True)
class CustomField:
    """Asks `collate` to gather `info[source_field]` into a tensor named `destination_field`."""

    source_field: str
    destination_field: str
    data_type: torch.dtype = torch.float32


@dataclass(kw_only=True, eq=False)
class Experience:
    """Tokens with what was learned about them. Tensor fields also take numpy arrays and lists.

    `tokens` holds the prompt and then the response; the per-token fields cover the response. With
    `chosen` and `rejected` the experience is a preference pair, and `tokens` is the prompt alone.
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

    def __post_init__(self) -> None:
        values = vars(self)
        for name, dtype in TENSOR_FIELDS.items():
            value = values.get(name)
            if value is not None and not isinstance(value, Tensor):
                values[name] = as_tensor(value, dtype, name)
        if self.tokens is None:
            raise InvalidInput("tokens is missing")
        if not isinstance(self.eid, EID):
            values["eid"] = _as_eid(self.eid)
        for name, empty in (("info", dict), ("metrics", dict), ("custom_fields", list)):
            if values[name] is None:
                values[name] = empty()
        if self.multi_modal_inputs:
            self.multi_modal_inputs = {
                key: as_tensor(value, "float32", f"multi_modal_inputs[{key!r}]")
                for key, value in self.multi_modal_inputs.items()
            }
        if self.chosen is not None and self.rejected is not None:
            self.prompt_length = self.tokens.numel()
        elif self.action_mask is None:
            length = self.tokens.shape[0] if self.tokens.ndim else 1
            response = max(length - check_int(self.prompt_length, "prompt_length", low=0), 0)
            self.action_mask = torch.full((response,), self.truncate_status != "prompt_truncated")


def as_tensor(value: Any, list_dtype: str, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        if not isinstance(value, np.ndarray):
            return torch.from_numpy(from_list(value, list_dtype))
        # The copy also mends what torch refuses: negative strides, foreign byte order, read-only memory.
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    except InvalidInput as error:
        raise Misfit.within(name, error) from None
    except TypeError:
        raise InvalidInput(f"{name} has the unsupported dtype {value.dtype}") from None


def _as_eid(value: object) -> EID:
    if value is None:
        return EID()
    if isinstance(value, Mapping) and value.keys() <= EID.__dataclass_fields__.keys():
        return EID(**value)
    raise InvalidInput("eid must be an EID, or a dict of its fields")
