"""The data that every system is given, and the check that it came back unchanged.

The peers' environment imports this too, so it knows nothing of rollq.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

GROUP_SIZE = 8
WRITE_SIZE = 64
READ_SIZE = 256
VOCABULARY = 151_936
EXPERTS = 128
TENSORS = ("tokens", "logprobs", "action_mask", "routed_experts")


class Shape(NamedTuple):
    """Mean lengths in tokens, and how many experiences one throughput trial moves."""

    prompt: int
    response: int
    experiences: int
    write_size: int = WRITE_SIZE
    read_size: int = READ_SIZE
    routing: tuple[int, int] | None = None
    """The layers and choices of a mixture of experts, for each of which a token has an expert's id."""

    @property
    def mean_bytes(self) -> int:
        experts = math.prod(self.routing) * (self.prompt + self.response) if self.routing else 0
        return 4 * self.prompt + 9 * self.response + experts


SHAPES = {
    "short": Shape(64, 192, 8192),
    "typical": Shape(512, 3584, 4096),
    "long": Shape(2048, 30720, 768),
    "moe": Shape(512, 3584, 256, write_size=16, read_size=64, routing=(48, 8)),
}
DISTRIBUTIONS = ("zipf", "uniform")


class Sample(NamedTuple):
    """One experience, in no system's format."""

    task: int
    run: int
    prompt_length: int
    reward: float
    model_version: int
    tokens: torch.Tensor
    logprobs: torch.Tensor
    action_mask: torch.Tensor
    routed_experts: torch.Tensor | None = None

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


Fingerprints = Mapping[tuple[int, int], int]


class WrongData(Exception):
    """A system returned something other than what was written."""


def generate(
    shape: str, count: int, distribution: str = "zipf", group_size: int = GROUP_SIZE
) -> list[Sample]:
    """Make `count` samples in groups that share a prompt. A smaller count gives a prefix of a larger."""
    means, ids = SHAPES[shape], _token_table(distribution)
    random = np.random.default_rng(0)

    def draw_tokens(mean: int) -> np.ndarray:
        length = random.integers(mean // 2, mean * 3 // 2, endpoint=True)
        return ids[random.integers(len(ids), size=length)]

    samples = []
    for index in range(count):
        task, run = divmod(index, group_size)
        if run == 0:
            prompt = draw_tokens(means.prompt)
        response = draw_tokens(means.response)
        # Drawn in double precision, so that every bit of the float32 mantissa is random.
        logprobs = -random.standard_exponential(len(response)).astype(np.float32)
        experts = means.routing and torch.from_numpy(
            random.integers(EXPERTS, size=(len(prompt) + len(response), *means.routing), dtype=np.uint8)
        )
        samples.append(
            Sample(
                task=task,
                run=run,
                prompt_length=len(prompt),
                reward=random.random(),
                model_version=1 + task // 32,
                tokens=torch.from_numpy(np.concatenate([prompt, response])),
                logprobs=torch.from_numpy(logprobs),
                action_mask=torch.ones(len(response), dtype=torch.bool),
                routed_experts=experts,
            )
        )
    return samples


@cache
def _token_table(distribution: str) -> np.ndarray:
    """Token ids, each repeated in proportion to its probability."""
    # Real tokenizers give frequent tokens small ids. Scattering them makes compression no easier than that.
    ids = np.random.default_rng(0).permutation(VOCABULARY).astype(np.int32)
    if distribution == "uniform":
        return ids
    return np.repeat(ids, np.rint(VOCABULARY / np.arange(1, VOCABULARY + 1)).astype(np.int64))


def as_experience(sample: Sample, experience_type: Any, eid_type: Any) -> Any:
    """Build rollq's or Trinity-RFT's `Experience`; their constructors agree."""
    return experience_type(
        eid=eid_type(batch=0, task=str(sample.task), run=sample.run),
        prompt_length=sample.prompt_length,
        reward=sample.reward,
        info={"model_version": sample.model_version},
        **sample.tensors,
    )


def as_sample(experience: Any) -> Sample:
    return Sample(
        task=int(experience.eid.task),
        run=experience.eid.run,
        prompt_length=experience.prompt_length,
        reward=experience.reward,
        model_version=experience.info["model_version"],
        tokens=experience.tokens,
        logprobs=experience.logprobs,
        action_mask=experience.action_mask,
        routed_experts=experience.routed_experts,
    )


def fingerprint(sample: Sample) -> int:
    """A checksum of every scalar, and of each tensor's dtype, shape and bits."""
    checksum = 0
    for value in sample:
        if isinstance(value, torch.Tensor):
            checksum = zlib.crc32(f"{value.dtype}{tuple(value.shape)}".encode(), checksum)
            checksum = zlib.crc32(value.contiguous().numpy(), checksum)
        else:
            checksum = zlib.crc32(f"{value!r},".encode(), checksum)
    return checksum


def fingerprints(samples: Iterable[Sample]) -> Fingerprints:
    return {(sample.task, sample.run): fingerprint(sample) for sample in samples}


def verify(written: Fingerprints, read: Iterable[Sample]) -> None:
    """Raise `WrongData` unless each written sample was read exactly once, unchanged, in any order."""
    seen: Counter[tuple[int, int]] = Counter()
    for sample in read:
        key = (sample.task, sample.run)
        seen[key] += 1
        if key not in written:
            raise WrongData(f"(task, run) {key} was never written")
        if seen[key] > 1:
            raise WrongData(f"(task, run) {key} was read twice")
        if fingerprint(sample) != written[key]:
            raise WrongData(f"(task, run) {key} came back changed")
    if missing := written.keys() - seen.keys():
        raise WrongData(f"{len(missing)} of {len(written)} are missing, first (task, run) {min(missing)}")


def chunks(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
