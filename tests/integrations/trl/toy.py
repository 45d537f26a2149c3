"""A model that trains in milliseconds, and rollouts for it. As a script, one rank of `resume`."""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig

from rollq import EID, Consumer, Experience
from rollq.integrations.trl import RollqGRPOTrainer

WORDS = ["<pad>", "<eos>", *"abcdef"]
GROUP = 4


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), bos_token_id=None, eos_token_id=1, **sizes))


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def rollouts(groups):
    """Always the same ones. The second token of each response is a tool's."""
    random = torch.Generator().manual_seed(1)
    for task in range(groups):
        for run in range(GROUP):
            length = 3 + (task + run) % 4
            yield Experience(
                eid=EID(task=task, run=run),
                tokens=torch.randint(2, len(WORDS), (2 + length,), generator=random),
                prompt_length=2,
                logprobs=-2 - torch.rand(length, generator=random) / 5,
                action_mask=torch.arange(length) != 1,
                reward=torch.rand(1, generator=random).item(),
            )


def trainer(consumer, folder, *, options=None, source=None, **settings):
    usual = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "disable_tqdm": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "learning_rate": 1e-2,
        "max_steps": 3,
        "num_generations": GROUP,
        "per_device_train_batch_size": 2 * GROUP,
        "max_completion_length": 4,
    }
    args = GRPOConfig(str(folder), **usual | settings)
    return RollqGRPOTrainer(
        source or model(), args=args, processing_class=tokenizer(), consumer=consumer, **options or {}
    )


def weights(trained):
    return torch.cat([parameter.detach().flatten() for parameter in trained.model.parameters()])


class AfterStep(TrainerCallback):
    def __init__(self, action):
        self._action = action

    def on_step_end(self, args, state, control, model, **_):
        self._action(state.global_step, model)


class Crash(Exception):
    pass


def crash_at(step):
    def crash(reached, _):
        if reached == step:
            raise Crash

    return {"callbacks": [AfterStep(crash)]}


def resume(straight, interrupted, folder, connection, **settings):
    """The weights of a run that goes straight to step 8, and of one that dies in steps 2 and 6."""
    settings |= {"max_steps": 8, "save_strategy": "steps", "save_steps": 3}

    def run(buffer, checkpoint=None, options=None):
        consumer = Consumer(buffer, name="trainer", **connection)
        made = trainer(consumer, folder / buffer, options=options, **settings)
        try:
            made.train(resume_from_checkpoint=checkpoint)
        except Crash:
            made.accelerator.wait_for_everyone()
        return weights(made)

    expected = run(straight)
    run(interrupted, options=crash_at(2))
    run(interrupted, options=crash_at(6))
    return expected, run(interrupted, checkpoint=True)


if __name__ == "__main__":
    straight, interrupted, folder = sys.argv[1:]
    both = resume(straight, interrupted, Path(folder), {}, ddp_backend="gloo")
    print("weights", json.dumps([one.tolist() for one in both]))
    torch.distributed.destroy_process_group()
