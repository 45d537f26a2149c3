"""Continuing a partial rollout. `Experience.extend` is the way in."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollq.core.checks import brief, check_int
from rollq.core.errors import InvalidInput
from rollq.items.dtypes import common_dtype, has_values
from rollq.items.fields import (
    BUILT_IN,
    PER_TOKEN,
    TENSOR_FIELDS,
    VERSIONS,
    Document,
    check_custom_names,
    to_array,
)
from rollq.items.records import new_suffix
from rollq.items.tensors import find_torch, from_array, torch_dtype
from rollq.items.values import Misfit, is_tensor

log = logging.getLogger(__name__)

_CONTINUED = (*(name for name in PER_TOKEN if name != "action_mask"), "routed_experts")
# These describe the shorter response as a whole. Kept, they would pass for a verdict on the longer one.
_OUTDATED = ("reward", "response_text", "advantages", "returns", "teacher_logprobs")


def extended(
    old: Document, tokens: Any, action_mask: Any, model_version: Any, per_token: Mapping[str, Any]
) -> Document:
    """The attributes of an experience, continued. Those of the old one are not changed."""
    if old["_partial"]:
        raise InvalidInput("an experience that was read with fields=[...] cannot be extended")
    if old["chosen"] is not None or old["rejected"] is not None:
        raise InvalidInput("a preference pair cannot be extended")
    for name in per_token:
        if name in BUILT_IN | {VERSIONS} and name not in _CONTINUED:
            raise InvalidInput(f"per_token cannot continue {name!r}")
    joint = _Joint(old, tokens, action_mask)
    new: Document = old | dict.fromkeys(_OUTDATED) | {"tokens": joint.tokens, "action_mask": joint.mask}
    new |= {name: copy.copy(old[name]) for name in ("info", "metrics", "fields", "custom_fields")}
    new["eid"] = dataclasses.replace(old["eid"], suffix=new_suffix())
    new["info"].pop("use_count", None)
    if old["truncate_status"] == "response_truncated":
        new["truncate_status"] = None

    for name in _CONTINUED:
        if name not in _OUTDATED or per_token.get(name) is not None:
            new[name] = joint.continued(name, old[name], per_token.get(name))
    custom = {name: values for name, values in per_token.items() if name not in TENSOR_FIELDS}
    check_custom_names(custom)
    for name, values in custom.items():
        new["fields"][name] = joint.continued(name, old["fields"].get(name), values)
    for name in old["fields"].keys() - custom.keys() - {VERSIONS}:
        if joint.looks_per_token(old["fields"][name]):
            _warn_not_continued(name)

    version = None if model_version is None else check_int(model_version, "model_version")
    if (versions := joint.versions(old["fields"].get(VERSIONS), old["info"], version)) is not None:
        new["fields"][VERSIONS] = versions
        version = min(versions.tolist(), default=version)
    if version is not None:
        new["info"]["model_version"] = version
    return new


@functools.lru_cache(maxsize=1024)
def _warn_not_continued(name: str) -> None:
    # Its length may match by chance, so it is neither padded nor refused.
    log.warning("extend left the field %s as it was; if it is per token, pass it in per_token", brief(name))


class _Joint:
    """Joins values for the old tokens and the new. Results are tensors or arrays, as the old tokens are."""

    def __init__(self, old: Document, tokens: Any, action_mask: Any) -> None:
        self._torch = None if isinstance(old["tokens"], np.ndarray) else find_torch()
        before, after = self._convert("tokens", old["tokens"]), self._convert("tokens", tokens)
        for ids in (before, after):
            if ids.ndim != 1 or (len(ids) and "int" not in str(ids.dtype)):
                raise InvalidInput(f"tokens must be a row of integers, not {ids.dtype} {list(ids.shape)}")
        self._sequence, self._added = len(before), len(after)
        self._response = len(before) - check_int(old["prompt_length"], "prompt_length", 0, len(before))
        self.tokens = self._join("tokens", before, after)

        usable = old["truncate_status"] != "prompt_truncated"
        masks = [usable if mask is None else mask for mask in (old["action_mask"], action_mask)]
        before = self._fit("action_mask", masks[0], [self._response], "the response") != 0
        after = self._fit("action_mask", masks[1], [self._added], "the extension") != 0
        self._old_actions, self._new_actions = bool(before.any()), bool(after.any())
        self.mask = self._join("action_mask", before, after)

    def _convert(self, name: str, value: Any) -> Any:
        try:
            if is_tensor(value):
                if not has_values(value):
                    raise InvalidInput("is a tensor that is not dense, or has no data")
                if self._torch:
                    return value
                narrow_float = value.is_floating_point() and value.element_size() < 4
                value = (value.float() if narrow_float else value).numpy(force=True)
            array = to_array(value, name)
            if array.dtype.kind not in "biufc":
                raise InvalidInput("must hold numbers only")
            return from_array(array) if self._torch else array
        except InvalidInput as error:
            raise Misfit.within(name, error) from None

    def _fit(self, name: str, value: Any, lengths: list[int], what: str) -> Any:
        """Values of one of these lengths. A single number stands for every token."""
        values = self._convert(name, value)
        if values.ndim == 0:
            return values.repeat(lengths[0])
        if len(values) not in lengths:
            raise InvalidInput(f"{name} has length {len(values)}, but {what} has {lengths[0]} tokens")
        return values

    def _join(self, name: str, before: Any, after: Any) -> Any:
        # An empty list says nothing of the dtype or of further dimensions.
        parts = [part for part in (before, after) if len(part)] or [before]
        if parts[0].shape[1:] != parts[-1].shape[1:]:
            raise InvalidInput(
                f"{name} has entries of shape {list(before.shape[1:])}, "
                f"but those for the new tokens have {list(after.shape[1:])}"
            )
        if parts[0].dtype != parts[-1].dtype:
            dtype = common_dtype(part.dtype for part in parts)
            parts = [part.to(torch_dtype(dtype)) if self._torch else part.astype(dtype) for part in parts]
        if self._torch:
            return self._torch.cat([part.to(parts[0].device) for part in parts])
        return np.concatenate(parts)

    def _zeros(self, like: Any, length: int) -> Any:
        shape = (length, *like.shape[1:])
        return like.new_zeros(shape) if self._torch else np.zeros(shape, like.dtype)

    def continued(self, name: str, before: Any, after: Any) -> Any:
        """One per-token field. Zeros stand in only where they cannot be mistaken for a value."""
        if before is None and after is None:
            return None
        lengths = [self._response] if name in PER_TOKEN else [self._response, self._sequence]
        needs_old, needs_new = self._old_actions, self._new_actions
        if name == "token_level_reward":
            needs_old = needs_new = False
        elif name == "routed_experts":
            # Every token is routed, whether or not it is in the loss.
            lengths.append(self._sequence - 1)
            if after is not None:
                after = self._convert(name, after)
                # An engine that resumes a rollout routes all of it again.
                if after.ndim and len(after) > self._added and len(self.tokens) - len(after) in (0, 1):
                    return after
            needs_old, needs_new = self._response > 0, self._added > 0
        if before is not None:
            before = self._fit(name, before, lengths, "the response")
        if after is not None:
            after = self._fit(name, after, [self._added], "the extension")
        if before is None and needs_old:
            raise InvalidInput(f"{name} was given for the new tokens, but the earlier ones have none")
        if after is None and needs_new:
            remedy = "action_mask=False for a tool's output" if name == "logprobs" else f"set {name} to None"
            raise InvalidInput(f"the earlier tokens have {name}: give it for the new ones too, or {remedy}")
        return self._join(
            name,
            self._zeros(after, self._response) if before is None else before,
            self._zeros(before, self._added) if after is None else after,
        )

    def looks_per_token(self, value: Any) -> bool:
        shape = (len(value),) if type(value) is list else getattr(value, "shape", ())
        return bool(self._added and shape and shape[0] and shape[0] in (self._response, self._sequence))

    def versions(self, before: Any, info: Mapping[Any, Any], version: int | None) -> Any:
        """The version of each token of the response. Without a new one, the last goes on."""
        if before is None or not self._response:
            before = info.get("model_version")
            if before is not None:
                before = check_int(before, "info['model_version']")
            elif version is None:
                return None
            elif self._old_actions:
                raise InvalidInput("the earlier tokens have no version: set info['model_version'] first")
            else:
                before = version
            last = before
        before = self._fit(VERSIONS, before, [self._response], "the response")
        if before.ndim != 1 or (len(before) and "int" not in str(before.dtype)):
            raise InvalidInput(f"fields[{VERSIONS!r}] must be a row of integers")
        if self._response:
            last = int(before[-1])
        after = self._fit(VERSIONS, last if version is None else version, [self._added], "the extension")
        return self._join(VERSIONS, before, after)
