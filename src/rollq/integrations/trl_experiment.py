# mypy: allow-subclassing-any
"""The TRL trainer's part in an experiment. An optimizer's step is the experiment's step."""

import contextlib
import math
import os
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any

import trl
from accelerate.utils import gather_object
from transformers import TrainerCallback

from rollq import Experiment, InvalidInput, Trainer, TrainingBatch
from rollq.integrations.trl_passes import Pass, Row, episode_rows, is_truncated, plan
from rollq.integrations.trl_rollouts import check_fresh

SaveWeights = Callable[[Any, int], str | os.PathLike[str] | None]


def check_experiment(experiment: Experiment, save_weights: SaveWeights | None, args: Any) -> None:
    """Refuse the settings that contradict it."""
    if not isinstance(experiment, Experiment):
        raise InvalidInput("experiment must be an Experiment, such as Experiment('sums-1')")
    if not callable(save_weights):
        raise InvalidInput(
            "an experiment needs save_weights(trainer, step), a function that saves the weights for the "
            "explorers and returns where they are"
        )
    if args.num_iterations != 1 or args.steps_per_generation != args.gradient_accumulation_steps:
        raise InvalidInput(
            "each batch of an experiment makes one update, so leave num_iterations, steps_per_generation and "
            "generation_batch_size unset"
        )
    for name in ("scale_rewards", "multi_objective_aggregation"):
        if getattr(args, name) != getattr(trl.GRPOConfig, name):
            raise InvalidInput(f"{name} would do nothing: advantages come from the experiment's advantage_fn")
    config = experiment.config()
    if config.advantage_fn is None:
        raise InvalidInput(f"experiment {config.name!r} has no advantage_fn, which this trainer needs")
    if config.temperature != args.temperature:
        raise InvalidInput(
            f"experiment {config.name!r} samples at a temperature of {config.temperature}, so "
            f"GRPOConfig(temperature={args.temperature}) would bias every ratio"
        )


def _deviation(rewards: list[float]) -> float:
    return stdev(rewards) if len(rewards) > 1 else 0.0


class Steps(TrainerCallback):
    """Reads each step's batch, publishes its weights and marks its checkpoint."""

    def __init__(self, owner: Any, experiment: Experiment, save_weights: SaveWeights) -> None:
        self._owner, self._experiment, self._save_weights = owner, experiment, save_weights
        self.running = contextlib.ExitStack()
        """Leaving it closes the experiment's trainer."""
        self.trainer: Trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """By now a checkpoint's weights and step are loaded."""
        ranks = {"dp_rank": args.process_index, "dp_size": args.world_size}
        self.trainer = self.running.enter_context(
            self._experiment.trainer(state.global_step, tensors="torch", **ranks)
        )
        self._checked = False
        self._publish(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._publish(state.global_step)

    def _publish(self, step: int) -> None:
        weights = self._save_weights(self._owner, step)
        # Each process may be writing a shard.
        self._owner.accelerator.wait_for_everyone()
        if self._owner.accelerator.is_main_process:
            self.trainer.publish(step, weights)

    def mark_saved(self) -> None:
        # Preempted processes save at different moments, and could wait for each other for ever.
        if not self._owner.args.enable_jit_checkpoint:
            self._owner.accelerator.wait_for_everyone()
        if self._owner.accelerator.is_main_process:
            self.trainer.saved(self._owner.state.global_step)

    def read(self, micro_steps: int) -> list[list[Pass]]:
        """The next update's passes for each micro-step. The last, which syncs gradients, always has one."""
        owner, batch = self._owner, self.trainer.read()
        episodes = episode_rows(batch)
        self._checked = self._checked or check_fresh(owner, batch)
        self._log_figures(batch, episodes)
        if owner.log_completions:
            self._log_completions([row for episode in episodes for row in episode])
        passes = plan(episodes, batch.total_episodes, owner.args, owner._tokenizer.pad_token_id)
        count = len(passes)
        return [passes[i * count // micro_steps : (i + 1) * count // micro_steps] for i in range(micro_steps)]

    def _log_figures(self, batch: TrainingBatch, episodes: list[list[Row]]) -> None:
        own = [(sum(sum(row["env_mask"]) for row in one), is_truncated(one)) for one in episodes]
        lengths, truncated = zip(*gather_object(own), strict=True)
        rewards = [reward for source in batch.rewards.values() for reward in source]
        figures = {
            "reward": fmean(rewards),
            "reward_std": _deviation(rewards),
            "completions/mean_length": fmean(lengths),
            "completions/min_length": min(lengths),
            "completions/max_length": max(lengths),
            "completions/clipped_ratio": fmean(truncated),
        }
        for source, values in batch.rewards.items():
            figures[f"rewards/{source}/mean"] = fmean(values)
            figures[f"rewards/{source}/std"] = _deviation(values)
        metrics, state = self._owner._metrics["train"], self._owner.state
        for name, value in figures.items():
            metrics[name].append(value)
        state.num_input_tokens_seen += batch.total_tokens
        metrics["num_tokens"] = [state.num_input_tokens_seen]

    def _log_completions(self, own: list[Row]) -> None:
        rows, logs = gather_object(own), self._owner._logs
        for part in ("prompt", "completion"):
            ids = [row[f"{part}_ids"] for row in rows]
            logs[part].extend(self._owner._tokenizer.batch_decode(ids, skip_special_tokens=True))
        *for_evaluation, stored = self._owner.reward_func_names
        for name in for_evaluation:
            logs["rewards"][name].extend([math.nan] * len(rows))
        logs["rewards"][stored].extend(row["reward"] for row in rows)
        logs["advantages"].extend(row["advantage"] for row in rows)
