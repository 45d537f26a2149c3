"""Per-token arithmetic is done in numpy, whether an experience holds arrays or torch tensors."""

from typing import Any

import numpy as np

from rollq.items.arrays import Array
from rollq.items.experience import Experience
from rollq.items.tensors import from_array
from rollq.items.values import is_tensor
from rollq.pipeline.operators.base import refuse

_FLOAT32_MAX = 3.4e38


def _numbers(value: Any) -> Array:
    return np.asarray(value.detach().cpu().double() if is_tensor(value) else value, dtype=np.float64)


def mask_of(experience: Experience) -> Array:
    if experience.action_mask is None:
        raise refuse(experience, "has no action_mask to spread an advantage over")
    return _numbers(experience.action_mask)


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


def assign(experience: Experience, scores: float | Array, returns: Array | None = None) -> None:
    """Set `advantages` to the scores under the action mask. `returns` are the same, unless given."""
    mask = mask_of(experience)
    # A token outside the mask may have any log-probability, and infinity times 0 would be NaN.
    advantages = np.where(mask != 0, scores, 0) * mask if isinstance(scores, np.ndarray) else scores
    for name, values in (("advantages", advantages), ("returns", advantages if returns is None else returns)):
        numbers = np.asarray(values)
        if (unfit := numbers[~(np.abs(numbers) <= _FLOAT32_MAX)]).size:
            raise refuse(experience, f"would get the advantage {unfit[0]}, which float32 cannot hold")
        spread = numbers if numbers.ndim else numbers * mask
        setattr(experience, name, _like_mask(experience, np.array(spread, dtype=np.float32)))
