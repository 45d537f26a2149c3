# mypy: allow-subclassing-any
"""TRL's `GRPOTrainer`, on rollouts from an experiment or a buffer. docs/trl.md has the lines to add."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import trl
from accelerate.utils import broadcast_object_list
from datasets import Dataset

from rollq import Batch, Consumer, EndOfStream, Experiment, InvalidInput, RollqError, Trainer, new_launch
from rollq.integrations.seams import require
from rollq.integrations.trl_experiment import SaveWeights, Steps, check_experiment
from rollq.integrations.trl_passes import Pass
from rollq.integrations.trl_rollouts import check_fresh, columns
from rollq.integrations.trl_start import Start

require(
    trl,
    "1.20",
    {
        "trl:GRPOTrainer.__init__": "self model reward_funcs args train_dataset eval_dataset",
        "trl:GRPOTrainer.get_batch_samples": "self epoch_iterator num_batches device",
        "trl:GRPOTrainer.training_step": "self model inputs num_items_in_batch",
        "trl:GRPOTrainer._compute_loss": "self model inputs",
        "trl:GRPOTrainer._get_per_token_logps_and_entropies": "self model input_ids attention_mask",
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
        experiment: Each of its batches makes one update, whose weights are published.
        save_weights: With an experiment. Every process calls it with this trainer and the step, at the start
            and after each update. What the main process returns becomes the version's `weights`.
        consumer: In place of an experiment, a named consumer. The trainer gives it its rank, size and launch.
    """

    # These are TRL's.
    _step: int
    _buffered_inputs: Any
    reward_funcs: list[Any]
    reward_processing_classes: list[Any]
    reward_weights: torch.Tensor
    rollout_func: Any
    mask_truncated_completions: bool

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *arguments: Any,
        experiment: Experiment | None = None,
        save_weights: SaveWeights | None = None,
        consumer: Consumer | None = None,
        **options: Any,
    ) -> None:
        _check_arguments(args, options)
        if experiment is not None and consumer is None:
            check_experiment(experiment, save_weights, args)
        elif consumer is not None and experiment is None and save_weights is None:
            _check_consumer(consumer, args)
        else:
            raise InvalidInput("give either an experiment with save_weights, or a consumer")
        _check_settings(args, evaluates=eval_dataset is not None)
        if eval_dataset is not None and not reward_funcs:
            raise InvalidInput(
                "eval_dataset is generated and scored by the trainer, so it needs reward_funcs"
            )
        if train_dataset is not None or (reward_funcs and eval_dataset is None):
            log.warning("rollouts and rewards come from rollq: train_dataset and reward_funcs take no part")
        self._groups = args.generation_batch_size // args.num_generations
        # TRL counts in steps of one micro-batch, and takes this many on each batch of rollouts.
        self._steps_per_batch: int = args.steps_per_generation * args.num_iterations
        # TRL's loop is driven by a data set. With this length, its epochs end only between updates.
        blanks = Dataset.from_dict({"prompt": [""] * self._groups * args.gradient_accumulation_steps})
        super().__init__(model, reward_funcs or stored, args, blanks, eval_dataset, *arguments, **options)
        if self.get_tp_size() > 1:
            raise InvalidInput("tensor parallelism is not supported, since each process reads its own groups")
        if reward_funcs:
            self.reward_funcs = [*self.reward_funcs, stored]
            self.reward_func_names.append(stored.__name__)
            self.reward_processing_classes = [*self.reward_processing_classes, None]
            self.reward_weights = torch.cat([self.reward_weights, torch.ones(1)])
        self._template = consumer
        self._steps: Steps | None = None
        if experiment is not None and save_weights is not None:
            self._steps = Steps(self, experiment, save_weights)
            # First, so that other callbacks find the step's version published.
            self.callback_handler.callbacks.insert(0, self._steps)

    @property
    def experiment_trainer(self) -> Trainer:
        """The experiment's `Trainer`, for callbacks that `evaluate` with it."""
        if self._steps is None:
            raise AttributeError("this trainer has a consumer, and no experiment")
        return self._steps.trainer

    def train(self, *arguments: Any, **options: Any) -> Any:
        """Train until `max_steps` or the end of the buffer. Resuming a checkpoint resumes its batches."""
        if self._steps:
            with self._steps.running:
                return super().train(*arguments, **options)
        assert self._template is not None
        self._consumer = self._template.with_options(
            launch=new_launch(),
            tensors="torch",
            dp_rank=self.accelerator.process_index,
            dp_size=self.accelerator.num_processes,
        )
        # The batches that are read and not yet wholly in the weights, by the micro-step that each begins at.
        self._batches: dict[int, Batch] = {}
        self._start = Start(self._consumer, self.args.output_dir)
        self._buffered_inputs, self._placed, self._checked = None, False, False
        with self._consumer:
            output = super().train(*arguments, **options)
        if self.accelerator.is_main_process:
            self._start.settle()
        return output

    def _beginning(self, step: int) -> int:
        """The first micro-step on the batch that this one is on."""
        return step - step % self._steps_per_batch

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Read all that the next update needs before it begins, so that the stream cannot end inside it."""
        try:
            if self._steps:
                return self._steps.read(num_batches), None
            self._read_batches(num_batches)
        except EndOfStream as end:
            log.warning("training stops after step %d: %s", self.state.global_step, end)
            self.control.should_training_stop = True
            self.control.should_save = self.args.save_strategy != "no"
            return [], None
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """With an experiment, a micro-step has as many passes as its sequences need."""
        if not self._steps:
            return super().training_step(model, inputs, num_items_in_batch)
        loss, syncs = torch.zeros((), device=self.args.device), self.accelerator.sync_gradients
        for one in inputs:
            # DeepSpeed updates the weights in any backward pass for which this is set.
            self.accelerator.sync_gradients = syncs and one is inputs[-1]
            # TRL's own would count each pass as a micro-step.
            loss += super(trl.GRPOTrainer, self).training_step(model, one, num_items_in_batch)
        return loss

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        return super()._compute_loss(model, inputs) * inputs.get("weight", 1)

    def _read_batches(self, micro_steps: int) -> None:
        if not self._placed:
            self._go_to_saved_place()
        starts = range(self._beginning(self._step), self._step + micro_steps, self._steps_per_batch)
        self._batches = {start: batch for start, batch in self._batches.items() if start in starts}
        for start in starts[len(self._batches) :]:
            version = start // self.args.gradient_accumulation_steps
            self._batches[start] = self._consumer.read(groups=self._groups, model_version=version)

    def _go_to_saved_place(self) -> None:
        place = self.state.stateful_callbacks.get(_STATE_KEY)
        self._refuse_other_experiments(resuming=bool(place))
        if place:
            self._consumer.load_state_dict(place)
        else:
            # These weights have seen no batch, though a start that never saved may have read some.
            self._consumer.seek(1)
            consumer_id = self._consumer.state_dict()["consumer"]
            if self.accelerator.is_main_process:
                self._start.begin(consumer_id)
            self.accelerator.wait_for_everyone()
        self._step = self.state.global_step * self.args.gradient_accumulation_steps
        self._placed = True

    def _refuse_other_experiments(self, *, resuming: bool) -> None:
        """One process decides, before any other joins, and all stop together."""
        refusal: list[RollqError | None] = [None]
        if self.accelerator.is_main_process:
            try:
                self._start.check(resuming=resuming)
            except RollqError as error:
                refusal = [error]
        if found := broadcast_object_list(refusal)[0]:
            raise found

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._steps:
            super()._save_checkpoint(model, trial)
            self._steps.mark_saved()
            return
        # A preempted run saves within an update, so the place goes by the optimizer's steps alone.
        trained = self.state.global_step * self.args.gradient_accumulation_steps
        unfinished = self._batches.get(self._beginning(trained))
        after = None if unfinished is None else unfinished.number - 1
        self.state.stateful_callbacks[_STATE_KEY] = self._consumer.state_dict(after=after)
        super()._save_checkpoint(model, trial)
        if self.accelerator.is_main_process:
            self._start.settle()

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if isinstance(generation_batch, Pass):
            return generation_batch.inputs(self)
        if not self.model.training:
            return super()._prepare_inputs(generation_batch)
        # TRL shuffles a batch into micro-batches. A resume in the middle of one must shuffle it the same way.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.args.seed + self._step // self._steps_per_batch)
            return super()._prepare_inputs(generation_batch)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        if not self.model.training:
            return super()._generate_and_score_completions(inputs)
        batch = self._batches[self._beginning(self._step)]
        rollouts = columns(batch, self.num_generations)
        self._checked = self._checked or check_fresh(self, batch)
        prompts = self._tokenizer.batch_decode(rollouts["prompt_ids"], skip_special_tokens=True)
        # TRL would take for truncated whatever does not end in EOS, such as an answer with a stop string.
        self.rollout_func, self.mask_truncated_completions = lambda prompts, trainer: rollouts, False
        try:
            output = super()._generate_and_score_completions([{"prompt": prompt} for prompt in prompts])
        finally:
            self.rollout_func, self.mask_truncated_completions = None, self.args.mask_truncated_completions
        self._apply_truncation(output, torch.tensor(rollouts["truncated"], device=self.accelerator.device))
        # Left alone, TRL takes the rollouts to be from the current weights, and corrects for nothing.
        output["old_per_token_logps"] = output["sampling_per_token_logps"]
        return output

    def _apply_truncation(self, output: dict[str, Any], truncated: torch.Tensor) -> None:
        """Set the masks and the metrics that depend on it."""
        lengths = self.accelerator.gather((output["completion_mask"] * output["tool_mask"]).sum(1))
        cut = self.accelerator.gather(truncated)
        ended = lengths[~cut].tolist() or [0]
        metrics = {
            "clipped_ratio": cut.float().mean().item(),
            "mean_terminated_length": sum(ended) / len(ended),
            "min_terminated_length": min(ended),
            "max_terminated_length": max(ended),
        }
        for name, value in metrics.items():
            self._metrics["train"][f"completions/{name}"][-1] = value
        if self.mask_truncated_completions:
            output["completion_mask"] = output["completion_mask"] * ~truncated[:, None]
            output["num_items_in_batch"] = lengths[~cut].sum()

    def _calculate_rewards(
        self, inputs: list[dict[str, Any]], prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Any:
        if not self.model.training:
            return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        # A column for each reward function, where NaN means that it does not apply.
        rewards = torch.full((len(inputs), len(self.reward_funcs)), torch.nan)
        rewards[:, -1] = torch.tensor([one["reward"] for one in inputs])
        return self.accelerator.gather(rewards.to(self.accelerator.device))


def _check_arguments(args: Any, options: dict[str, Any]) -> None:
    if args is None or args.max_steps <= 0:
        raise InvalidInput(
            "a buffer has no length to count epochs by, so args needs GRPOConfig(max_steps=...)"
        )
    for name in ("rollout_func", "tools", "environment_factory"):
        if options.get(name):
            raise InvalidInput(f"{name} belongs in the explorers, since this trainer makes no rollouts")


def _check_consumer(consumer: Consumer, args: Any) -> None:
    if not isinstance(consumer, Consumer):
        raise InvalidInput("consumer must be a Consumer, such as Consumer('rollouts', name='trainer')")
    share = args.generation_batch_size // args.world_size
    if share % args.num_generations:
        raise InvalidInput(
            f"each process takes whole groups, but its {share} rollouts (per_device_train_batch_size x "
            f"steps_per_generation) are no multiple of num_generations={args.num_generations}"
        )


def _check_settings(args: Any, *, evaluates: bool) -> None:
    """Refuse those that describe a generation in the trainer, and would change the loss or do nothing."""
    # Identity tells the default from an equal number that the user gave.
    unset = args.max_completion_length is trl.GRPOConfig.max_completion_length
    if args.loss_type == "dr_grpo" and (unset or not args.max_completion_length):
        raise InvalidInput(
            "loss_type='dr_grpo' divides by max_completion_length, so set that to the most tokens that the "
            "explorers generate for a rollout"
        )
    if args.use_vllm and (not evaluates or args.vllm_importance_sampling_correction):
        raise InvalidInput(
            "use_vllm serves only to generate for an eval_dataset, and needs "
            "vllm_importance_sampling_correction=False: the stored logprobs already correct for the engine"
        )
