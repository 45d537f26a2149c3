"""Writes whose items have things in common, in all the ways that a shared record tells apart."""

import numpy as np
import torch
from hypothesis import strategies as st

from rollq import EID, Experience


def noise(seed, count, dtype="uint8", top=151_936):
    """The same seed gives the same beginning, whatever the count."""
    return np.random.default_rng(seed).integers(top, size=count).astype(dtype)


def episodes(count=4, steps=30, turn=100, routing=(24, 8), messages=True):
    """One group as an experience for each step, and the same as one for each episode."""
    stepwise, merged, width = [], [], routing[0] * routing[1]
    for run in range(count):
        length = turn * (1 + 2 * steps)
        tokens = np.concatenate([noise(99, turn, "int32"), noise(run, length - turn, "int32")])
        experts = np.concatenate([noise(98, turn * width), noise(run + 50, (length - turn) * width)])
        experts, logprobs = experts.reshape(length, *routing), noise(run + 9, length, "float32")
        said = [
            {"role": "user", "content": noise(run * 999 + n, 2 * turn).tobytes().hex()}
            for n in range(2 * steps)
        ]

        def until(step, prompt, run=run, tokens=tokens, experts=experts, logprobs=logprobs, said=said):
            end = turn * (3 + 2 * step)
            return Experience(
                eid=EID(task="t", run=run, step=step),
                tokens=tokens[:end],
                prompt_length=prompt,
                logprobs=logprobs[prompt:end],
                routed_experts=experts[: end - 1],
                messages=said[: 2 * step + 2] if messages else None,
                reward=0.5,
                info={"model_version": 1},
            )

        stepwise += [until(step, turn * (2 + 2 * step)) for step in range(steps)]
        merged.append(until(steps - 1, turn))
    return stepwise, merged


_LENGTHS = st.sampled_from([0, 1, 7, 8, 9, 33, 700, 5000])
_STRETCHES = st.lists(st.tuples(st.integers(0, 2), _LENGTHS), min_size=1, max_size=3)


def _joined(stretches, top=151_936):
    return np.concatenate([noise(seed, count, "int64", top) for seed, count in stretches])


@st.composite
def _tensors(draw, dtypes):
    top, dtype = draw(st.sampled_from([1, 2, 50_000, 151_936, 151_936, 2**30])), draw(st.sampled_from(dtypes))
    flat = torch.from_numpy(_joined(draw(_STRETCHES), top))
    form = draw(st.sampled_from(["flat"] * 4 + ["rows", "strided", "scalar", "runs"]))
    if form == "rows":
        flat = flat[: len(flat) // 6 * 6].view(-1, 3, 2)
    elif form == "runs":
        flat = flat[:3].repeat_interleave(600)
    return flat.sum().to(dtype) if form == "scalar" else flat.to(dtype)[:: 2 if form == "strided" else 1]


_IDS = _tensors([torch.int32, torch.int32, torch.int64])
_ANY = _tensors([torch.float32, torch.float32, torch.bfloat16, torch.int16, torch.uint8, torch.bool])
_TEXTS = _STRETCHES.map(lambda stretches: "é" + _joined(stretches).astype("uint8").tobytes().hex())
_IMAGES = st.integers(0, 1).map(lambda seed: torch.from_numpy(noise(seed, 70_000)))
_VALUES = (
    st.none() | st.integers(-5, 5) | st.just(np.float32(2)) | _TEXTS | _IDS | _IMAGES | st.just((1, [2]))
)
_OPTIONAL = {
    "logprobs": _ANY,
    "action_mask": _ANY,
    "advantages": _ANY,
    "routed_experts": _IDS | _ANY,
    "reward": st.sampled_from([0.0, 1.5]),
    "prompt_text": _TEXTS,
    "truncate_status": _TEXTS,
    "messages": st.lists(_TEXTS.map(lambda text: {"content": text}), max_size=3),
    "multi_modal_inputs": st.fixed_dictionaries({"types": _IDS, "pixels": _IMAGES}),
    "info": st.fixed_dictionaries({}, optional={"model_version": st.integers(0, 3), 7: _VALUES}),
    "fields": st.dictionaries(st.sampled_from(["a", "b"]), _VALUES),
}
FIELD_CHOICES = st.none() | st.lists(st.sampled_from(["tokens", "a", "b", *_OPTIONAL][:-1]), unique=True)


@st.composite
def writes(draw, tasks=("t", "t", "t", "u", "")):
    usual = draw(st.fixed_dictionaries({}, optional=_OPTIONAL))
    items = []
    for _ in range(draw(st.integers(2, 7))):
        own = {
            name: draw(_OPTIONAL[name])
            for name in draw(st.sets(st.sampled_from(list(_OPTIONAL)), max_size=3))
        }
        eid = EID(task=draw(st.sampled_from(tasks)), run=draw(st.integers(0, 2)), step=len(items))
        items.append(Experience(eid=eid, tokens=draw(_IDS), **usual | own))
    return items
