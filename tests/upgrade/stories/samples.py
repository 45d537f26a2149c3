"""Items that are the same on every run, and plain descriptions of what rollq returns."""

import dataclasses
import hashlib
import time

import numpy as np
import pydantic
import torch

import rollq

_OF_A_BATCH = "number", "positions", "total_tokens", "probabilities"


def rollout(number, *, version=0, task="", run=0, step=0, **fields):
    return rollq.Experience(
        tokens=list(range(number, number + 4 + number % 3)),
        eid=rollq.EID(batch=1, task=task, run=run, step=step, suffix=f"n{number}"),
        info={"model_version": version},
        **fields,
    )


def rollouts(numbers, **fields):
    return [rollout(number, **fields) for number in numbers]


def group(task, runs, **fields):
    return [rollout(run, task=task, run=run, **fields) for run in runs]


def episodes(task, runs, steps=range(2), **fields):
    """A group whose runs have several steps."""
    return [
        rollout(10 * run + step, task=task, run=run, step=step, **fields) for run in runs for step in steps
    ]


def with_every_field():
    """Two experiences that between them use every field, packing and kind of value."""
    chat = [{"role": "user", "content": "2 + 2 = ? \N{SNOWMAN}"}]
    return [
        rollq.Experience(
            tokens=[(n * 7919) % 150_000 for n in range(203)],
            eid=rollq.EID(batch="b", task=7, run=1, step=2, suffix="full"),
            prompt_length=3,
            logprobs=torch.arange(200) / -8,
            action_mask=[n < 150 for n in range(200)],
            reward=0.25,
            priority=3.0,
            token_level_reward=torch.zeros(200),
            advantages=torch.full((200,), 0.5, dtype=torch.bfloat16),
            returns=torch.ones(200, dtype=torch.float64),
            teacher_logprobs=torch.arange(200, dtype=torch.float16),
            routed_experts=torch.arange(24, dtype=torch.uint8).reshape(4, 3, 2),
            multi_modal_inputs={"pixel_values": torch.eye(3)},
            truncate_status="response_truncated",
            prompt_text="2 + 2",
            # Longer than two stored pieces.
            response_text="four " * 60_000,
            info={"model_version": 4, 1: (2, [3, None]), "raw": b"\0\xff", "array": np.arange(3), "level": 2},
            metrics={"accuracy": 1.0, "scalar": np.float32(0.5), "tensor": torch.tensor([1, 2])},
            messages=chat,
            tools=[{"name": "add"}],
            custom_fields=[rollq.CustomField("level", "levels", torch.int64)],
        ),
        rollq.Experience(
            tokens=[1, 2],
            eid=rollq.EID(suffix="pair"),
            chosen=[3, 4],
            rejected=[5],
            chosen_messages=chat,
            rejected_messages=[],
        ),
    ]


def plain(value):
    """A value as JSON that keeps its types apart."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return plain(f"{type(value).__name__} {value.dtype} {tuple(value.shape)} {value.tolist()}")
    if isinstance(value, pydantic.BaseModel):
        return plain(value.model_dump())
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key if isinstance(key, str) else f"<{key!r}>": plain(one) for key, one in value.items()}
    if isinstance(value, rollq.Batch):
        details = {name: getattr(value, name) for name in _OF_A_BATCH if hasattr(value, name)}
        return plain({**details, "groups": [len(one) for one in value.groups], "items": list(value)})
    if isinstance(value, list):
        return [plain(one) for one in value]
    if isinstance(value, str) and len(value) > 200:
        return f"{value[:60]}... {hashlib.sha256(value.encode()).hexdigest()}"
    return value if isinstance(value, str | int | float | None) else repr(value)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "still false after 30 seconds"
        time.sleep(0.02)
    return value
