"""Helpers for the tests of records."""

import numpy as np
import torch

from rollq.items import codec


def round_trip(experience, **options):
    row, record = codec.encode(experience)
    return codec.decode(record, row.size, **options)


def plain(value):
    """A value in a form that `==` compares exactly, types and bits included."""
    if isinstance(value, torch.Tensor):
        return (
            "tensor",
            value.dtype,
            value.shape,
            value.contiguous().view(-1).view(torch.uint8).numpy().tobytes(),
        )
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [plain(one) for one in value]
    return type(value), value
