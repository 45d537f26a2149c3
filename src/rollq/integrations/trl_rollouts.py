"""Stored rollouts as TRL takes them, and the checks that they will train as their explorers meant."""

import inspect
from typing import Any

import torch

from rollq import Batch, Experience, InvalidInput

# The check of log-probabilities looks at no more than this, on each process.
_ROLLOUTS, _TOKENS = 8, 128
_TEMPERATURES = [twentieths / 20 for twentieths in range(4, 31)]
# Mean distances between log-probabilities. Below the first is rounding, and engines differ from trainers by
# far less than the second.
_ROUNDING, _OTHER_POLICY = 1e-3, 0.3


def columns(batch: Batch, num_generations: int) -> dict[str, list[Any]]:
    """A batch as a `rollout_func` returns it, group after group."""
    positions = dict(zip(map(id, batch), batch.positions, strict=True))
    rows = [
        checked_row(one, positions[id(one)], _flaw_in_group(one, group, num_generations))
        for group in batch.groups
        for one in group
    ]
    return {name: [row[name] for row in rows] for name in rows[0]}


def checked_row(one: Any, position: int, flaw: str | None = None) -> dict[str, Any]:
    if flaw := flaw or _flaw(one):
        raise InvalidInput(f"the rollout at position {position} ({one.eid.uid}) {flaw}")
    return {
        "prompt_ids": one.tokens[: one.prompt_length].tolist(),
        "completion_ids": one.tokens[one.prompt_length :].tolist(),
        # A tool's tokens may have NaN here, which a mask of 0 would not cancel.
        "logprobs": one.logprobs.where(one.action_mask.bool(), 0).tolist(),
        "env_mask": one.action_mask.long().tolist(),
        "reward": one.reward,
        "truncated": one.truncate_status == "response_truncated",
    }


def _flaw_in_group(one: Experience, group: list[Experience], num_generations: int) -> str | None:
    if any(other.eid.run == one.eid.run and other.eid.step != one.eid.step for other in group):
        return "is one of several steps of its run, which TRL would compare as if each were a rollout"
    if len(group) != num_generations:
        return f"is in a group of {len(group)}, but num_generations is {num_generations}"
    return None


def _flaw(one: Experience) -> str | None:
    response = len(one.tokens) - one.prompt_length
    if one.prompt_length < 1 or response < 1:
        return "has an empty prompt or response"
    if one.reward is None:
        return "has no reward"
    if abs(one.reward) > torch.finfo(torch.float32).max:
        return f"has the reward {one.reward}, which would ruin the weights"
    if any(value is not None for value in (one.multi_modal_inputs or {}).values()):
        return "has multi_modal_inputs, and this trainer takes only text"
    if one.logprobs is None or one.logprobs.shape != (response,):
        return f"needs logprobs for each of its {response} response tokens"
    if one.action_mask is None or one.action_mask.shape != (response,):
        return f"needs an action_mask for each of its {response} response tokens"
    if not one.logprobs[one.action_mask.bool()].isfinite().all():
        return "has logprobs that are not finite, which would ruin the weights"
    return None


def check_fresh(trainer: Any, batch: Batch) -> bool:
    """Raise unless rollouts of the current weights have a ratio of 1. False if the batch has none.

    Every process must call it, and all get the same answer.
    """
    step, temperature, accelerator = trainer.state.global_step, trainer.temperature, trainer.accelerator

    def is_fresh(one: Any) -> bool:
        return bool(one.info.get("model_version", 0) == step and one.action_mask[:_TOKENS].any())

    def total(values: Any) -> list[Any]:
        summed = accelerator.reduce(torch.as_tensor(values, device=accelerator.device), "sum")
        return list(summed.tolist())

    fewest = int(accelerator.gather(torch.tensor([len(batch)], device=accelerator.device)).min())
    chosen = sorted(batch, key=is_fresh, reverse=True)[: min(fewest, _ROLLOUTS)]
    fresh = [one for one in chosen if is_fresh(one)]
    tokens = sum(int(one.action_mask[:_TOKENS].count_nonzero()) for one in fresh)
    tokens, unversioned = total([tokens, sum("model_version" not in one.info for one in fresh)])
    if not tokens:
        return False
    temperatures = [temperature, *_TEMPERATURES]
    trainer.model.eval()
    try:
        # A sharded model needs as many passes on each process, so stale rollouts take one too.
        distances = [_distances(trainer, one, temperatures) * is_fresh(one) for one in chosen]
    finally:
        trainer.model.train()
    found, *others = (distance / tokens for distance in total(torch.stack(distances).sum(0)))

    start = f"the stored logprobs of rollouts from the current weights (version {step}) are {found:.3g} from"
    start += f" the model's at temperature={temperature} on average, which would bias every ratio."
    best, fitting = min(zip(others, _TEMPERATURES, strict=True))
    if found > _ROUNDING and best < found / 2:
        cause = (
            "They are from before temperature, as vLLM's are by default: start it with "
            "logprobs_mode='processed_logprobs'. If the explorers do sample at 1, set"
            if fitting == 1
            else f"They fit a temperature of {fitting}: sample at the same one as"
        )
        raise InvalidInput(f"{start} {cause} GRPOConfig(temperature=...)")
    # A rollout without a version may well be from other weights.
    if found > _OTHER_POLICY and not unversioned:
        raise InvalidInput(
            f"{start} Check that the explorers had these weights, that each value belongs to the token at "
            "its place, and that top-p, top-k and penalties are off"
        )
    return True


@torch.no_grad()
def _distances(trainer: Any, one: Any, temperatures: list[float]) -> torch.Tensor:
    """At each temperature, how far the stored log-probabilities of the first tokens are from the model's."""
    device, model = trainer.accelerator.device, trainer.model
    ids = one.tokens[: one.prompt_length + _TOKENS].long().to(device)
    count = len(ids) - one.prompt_length
    keeps = "logits_to_keep" in inspect.signature(trainer.accelerator.unwrap_model(model).forward).parameters
    with trainer.accelerator.autocast():
        output = model(
            input_ids=ids[None, :-1], use_cache=False, **{"logits_to_keep": count} if keeps else {}
        )
    trained = one.action_mask[:count].bool().to(device)
    logits, drawn = output.logits[0, -count:][trained].float(), ids[-count:][trained, None]
    stored = one.logprobs[:count].to(device)[trained, None].float()
    return torch.stack(
        [((logits / each).log_softmax(-1).gather(-1, drawn) - stored).abs().sum() for each in temperatures]
    )
