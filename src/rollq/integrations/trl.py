# mypy: allow-subclassing-any
"""TRL's `GRPOTrainer`, on rollouts from a buffer. docs/trl.md has the lines to add."""

import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import trl
from datasets import Dataset

from rollq import Batch, Consumer, EndOfStream, Experience, InvalidInput, new_launch
from rollq.integrations.seams import require

require(
    trl,
    "1.20",
    {
        "trl:GRPOTrainer.__init__": "self model reward_funcs args train_dataset eval_dataset",
        "trl:GRPOTrainer.get_batch_samples": "self epoch_iterator num_batches device",
        "trl:GRPOTrainer._prepare_inputs": "self generation_batch",
        "trl:GRPOTrainer._generate_and_score_completions": "self inputs",
        "trl:GRPOTrainer._calculate_rewards": "self inputs prompts completions completion_ids_list",
        "trl:GRPOTrainer._save_checkpoint": "self model trial",
    },
)

log = logging.getLogger(__name__)

# Where the place is kept in a checkpoint's trainer_state.json.
_STATE_KEY = "rollq"


def stored(prompts: list[Any], **_: Any) -> list[None]:
    """Names the stored rewards in TRL's metrics. It is called only in evaluation, where there are none."""
    return [None] * len(prompts)


class RollqGRPOTrainer(trl.GRPOTrainer):
    """Trains on the groups that explorers have stored, with their rewards, masks and log-probabilities.

    It takes `GRPOTrainer`'s arguments. `reward_funcs` only score `eval_dataset`, and `train_dataset` is
    not needed.

    Args:
        consumer: A named consumer of the rollouts. The trainer gives it its rank, size and launch.
    """

    # These are TRL's.
    _step: int
    _buffered_inputs: Any
    reward_funcs: list[Any]
    reward_processing_classes: list[Any]
    reward_weights: torch.Tensor
    rollout_func: Any

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *arguments: Any,
        consumer: Consumer,
        **options: Any,
    ) -> None:
        _check_arguments(consumer, args, options)
        if eval_dataset is not None and not reward_funcs:
            raise InvalidInput(
                "eval_dataset is generated and scored by the trainer, so it needs reward_funcs"
            )
        if train_dataset is not None or (reward_funcs and eval_dataset is None):
            log.warning("rollouts and rewards come from rollq: train_dataset and reward_funcs take no part")
        self._groups = args.generation_batch_size // args.num_generations
        # TRL counts in steps of one micro-batch, and takes this many on each batch of rollouts.
        self._steps_per_batch = args.steps_per_generation * args.num_iterations
        # TRL's loop is driven by a data set. With this length, its epochs end only between updates.
        blanks = Dataset.from_dict({"prompt": [""] * self._groups * args.gradient_accumulation_steps})
        super().__init__(model, reward_funcs or stored, args, blanks, eval_dataset, *arguments, **options)
        if reward_funcs:
            self.reward_funcs = [*self.reward_funcs, stored]
            self.reward_func_names.append(stored.__name__)
            self.reward_processing_classes = [*self.reward_processing_classes, None]
            self.reward_weights = torch.cat([self.reward_weights, torch.ones(1)])
        self._template = consumer
        self._consumer = consumer

    def train(self, *arguments: Any, **options: Any) -> Any:
        """Train until `max_steps` or the end of the buffer. Resuming a checkpoint resumes its batches."""
        self._consumer = self._template.with_options(
            launch=new_launch(),
            tensors="torch",
            dp_rank=self.accelerator.process_index,
            dp_size=self.accelerator.num_processes,
        )
        # The batches that are read and not yet trained to the end.
        self._batches: deque[Batch] = deque()
        self._buffered_inputs, self._placed = None, False
        with self._consumer:
            return super().train(*arguments, **options)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Read all that the next update needs before it begins, so that the stream cannot end inside it."""
        if not self._placed:
            self._go_to_saved_place()
        first = self._step - self._step % self._steps_per_batch
        starts = range(first, self._step + num_batches, self._steps_per_batch)
        try:
            for start in starts[len(self._batches) :]:
                version = start // self.args.gradient_accumulation_steps
                self._batches.append(self._consumer.read(groups=self._groups, model_version=version))
        except EndOfStream as end:
            log.warning("training stops after step %d: %s", self.state.global_step, end)
            self.control.should_training_stop = True
            self.control.should_save = self.args.save_strategy != "no"
            return [], None
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _go_to_saved_place(self) -> None:
        if place := self.state.stateful_callbacks.get(_STATE_KEY):
            self._consumer.load_state_dict(place)
        else:
            # These weights have seen no batch, though a start that never saved may have read some.
            self._consumer.seek(1)
            self._consumer.state_dict()
        self._step = self.state.global_step * self.args.gradient_accumulation_steps
        self._placed = True

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        unfinished = self._batches[0].number - 1 if self._batches else None
        self.state.stateful_callbacks[_STATE_KEY] = self._consumer.state_dict(after=unfinished)
        super()._save_checkpoint(model, trial)

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        loss = super().training_step(*arguments, **options)
        if self._step % self._steps_per_batch == 0:
            self._batches.popleft()
        return loss

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if not self.model.training:
            return super()._prepare_inputs(generation_batch)
        # TRL shuffles a batch into micro-batches. A resume in the middle of one must shuffle it the same way.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.args.seed + self._step // self._steps_per_batch)
            return super()._prepare_inputs(generation_batch)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        if not self.model.training:
            return super()._generate_and_score_completions(inputs)
        rollouts = _columns(self._batches[0], self.num_generations)
        prompts = self._tokenizer.batch_decode(rollouts["prompt_ids"], skip_special_tokens=True)
        self.rollout_func = lambda prompts, trainer: rollouts
        try:
            output = super()._generate_and_score_completions([{"prompt": prompt} for prompt in prompts])
        finally:
            self.rollout_func = None
        # Left alone, TRL takes the rollouts to be from the current weights, and corrects for nothing.
        output["old_per_token_logps"] = output["sampling_per_token_logps"]
        return output

    def _calculate_rewards(
        self, inputs: list[dict[str, Any]], prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Any:
        if not self.model.training:
            return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        # A column for each reward function, where NaN means that it does not apply.
        rewards = torch.full((len(inputs), len(self.reward_funcs)), torch.nan)
        rewards[:, -1] = torch.tensor([one["reward"] for one in inputs])
        return self.accelerator.gather(rewards.to(self.accelerator.device))


def _check_arguments(consumer: Consumer, args: Any, options: dict[str, Any]) -> None:
    if not isinstance(consumer, Consumer):
        raise InvalidInput("consumer must be a Consumer, such as Consumer('rollouts', name='trainer')")
    if args is None or args.max_steps <= 0:
        raise InvalidInput(
            "a buffer has no length to count epochs by, so args needs GRPOConfig(max_steps=...)"
        )
    for name in ("rollout_func", "tools", "environment_factory"):
        if options.get(name):
            raise InvalidInput(f"{name} belongs in the explorers, since this trainer makes no rollouts")
    share = args.generation_batch_size // args.world_size
    if share % args.num_generations:
        raise InvalidInput(
            f"each process takes whole groups, but its {share} rollouts (per_device_train_batch_size x "
            f"steps_per_generation) are no multiple of num_generations={args.num_generations}"
        )


def _columns(batch: Batch, num_generations: int) -> dict[str, list[Any]]:
    """A batch as a `rollout_func` returns it, group after group."""
    positions = dict(zip(map(id, batch), batch.positions, strict=True))
    rows = []
    for group in batch.groups:
        for one in group:
            if flaw := _flaw(one, len(group), num_generations):
                raise InvalidInput(f"the rollout at position {positions[id(one)]} ({one.eid.uid}) {flaw}")
            rows.append(
                {
                    "prompt_ids": one.tokens[: one.prompt_length].tolist(),
                    "completion_ids": one.tokens[one.prompt_length :].tolist(),
                    # A tool's tokens may have NaN here, which a mask of 0 would not cancel.
                    "logprobs": one.logprobs.where(one.action_mask.bool(), 0).tolist(),
                    "env_mask": one.action_mask.long().tolist(),
                    "reward": one.reward,
                }
            )
    return {name: [row[name] for row in rows] for name in rows[0]}


def _flaw(one: Experience, group_size: int, num_generations: int) -> str | None:
    response = len(one.tokens) - one.prompt_length
    if group_size != num_generations:
        return f"is in a group of {group_size}, but num_generations is {num_generations}"
    if one.prompt_length < 1 or response < 1:
        return "has an empty prompt or response"
    if one.reward is None:
        return "has no reward"
    if one.multi_modal_inputs:
        return "has multi_modal_inputs, and this trainer takes only text"
    if one.logprobs is None or one.logprobs.shape != (response,):
        return f"needs logprobs for each of its {response} response tokens"
    if one.action_mask is None or one.action_mask.shape != (response,):
        return f"needs an action_mask for each of its {response} response tokens"
    if not one.logprobs[one.action_mask.bool()].isfinite().all():
        return "has logprobs that are not finite, which would ruin the weights"
    return None
