"""Per-token arithmetic is done in numpy, whether an experience holds arrays or torch tensors."""

from typing import Any

import numpy as np

from rollq.core.errors import InvalidInput
from rollq.items.arrays import Array
from rollq.items.experience import Experience
from rollq.items.tensors import from_array
from rollq.items.values import is_tensor
from rollq.pipeline.operators.base import refuse

_FLOAT32_MAX = 3.4e38


def _numbers(value: Any) -> Array:
    return np.asarray(value.detach().cpu().double().numpy() if is_tensor(value) else value, dtype=np.float64)


def mask_of(experience: Experience) -> Array:
    if experience.action_mask is None:
        raise refuse(experience, "has no action_mask to spread an advantage over")
    mask = _numbers(experience.action_mask)
    if mask.ndim != 1:
        raise refuse(experience, f"has an action_mask of shape {mask.shape}, which is not one row")
    return mask


def per_token(experience: Experience, name: str) -> Array:
    """A field that must have one number for each token of the response."""
    if (value := getattr(experience, name)) is None:
        raise refuse(experience, f"has no {name}")
    numbers, mask = _numbers(value), mask_of(experience)
    if numbers.shape != mask.shape:
        raise refuse(experience, f"has {name} of shape {numbers.shape}, but an action_mask of {mask.shape}")
    return numbers


def _like_mask(experience: Experience, array: Array) -> Any:
    """An array as what the experience holds: itself, or a tensor on the same device."""
    model: Any = experience.action_mask
    if isinstance(model, list | tuple):
        model = experience.tokens
    return from_array(array, copy=False).to(model.device) if is_tensor(model) else array


def cleared_mask(experience: Experience) -> Any:
    mask: Any = experience.action_mask
    if is_tensor(mask):
        return mask.new_zeros(mask.shape)
    return _like_mask(experience, np.zeros(np.shape(mask), getattr(mask, "dtype", bool)))


def _as_float32(experience: Experience, values: Array) -> Array:
    if (unfit := values[~(np.abs(values) <= _FLOAT32_MAX)]).size:
        raise _too_large(experience, unfit[0])
    return values.astype(np.float32)


def _too_large(experience: Experience, value: float) -> InvalidInput:
    return refuse(experience, f"would get the advantage {value}, which float32 cannot hold")


def assign(experience: Experience, scores: float | Array, returns: Array | None = None) -> None:
    """Set `advantages` to the scores under the action mask. `returns` are the same, unless given."""
    mask = mask_of(experience)
    if isinstance(scores, np.ndarray):
        # A token outside the mask may have any log-probability, and infinity times 0 would be NaN.
        advantages = _as_float32(experience, np.where(mask != 0, scores, 0) * mask)
    elif abs(scores) <= _FLOAT32_MAX:
        # One score is checked before it is spread, which saves a pass over every token.
        advantages = (scores * mask).astype(np.float32)
    else:
        raise _too_large(experience, scores)
    returns = advantages.copy() if returns is None else _as_float32(experience, returns)
    experience.advantages = _like_mask(experience, advantages)
    experience.returns = _like_mask(experience, returns)
