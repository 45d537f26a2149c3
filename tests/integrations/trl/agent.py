"""Episodes for the toy model, and its training on them. As a script, one rank of a run."""

import json
import sys
from pathlib import Path

import torch

import rollq
from tests.integrations.trl import toy

GROUP = 3


def play(episode, model):
    """Always the same for a task and run. Run r has r + 1 branches, and task 0 never gets its first run."""
    task = episode.task.raw_task["n"]
    if (task, episode.run) == (0, 0):
        episode.fail("the sandbox is broken")
        return
    random = torch.Generator().manual_seed(10 * task + episode.run)
    for branch in range(episode.run + 1):
        tokens = [2 + branch]
        # The second turn extends the first, after a tool's token.
        for length in (1 + branch, 1 + task % 3):
            prompt = [*tokens, 7]
            tokens = prompt + torch.randint(2, len(toy.WORDS), (length,), generator=random).tolist()
            with torch.no_grad():
                options = model(torch.tensor([tokens])).logits[0, -length - 1 : -1].log_softmax(-1)
            logprobs = options[range(length), tokens[-length:]]
            cut = (task, episode.run, branch) == (1, 1, 0)
            episode.add_turn(prompt, tokens[-length:], logprobs, truncated=cut)
    episode.finish(reward=torch.rand(1, generator=random).item() + 10 * (episode.source == "code"))


class Explorer(toy.TrainerCallback):
    """Plays all that can be dealt, after each version, with the weights that were published."""

    def __init__(self, experiment):
        self._experiment, self._model = experiment, toy.model()

    def on_step_end(self, args, state, control, **_):
        while state.is_world_process_zero and (episode := self._experiment.deal()):
            self._model.load_state_dict(torch.load(episode.version.weights))
            play(episode, self._model)

    on_train_begin = on_step_end


def save_weights(trainer, step):
    path = Path(trainer.args.output_dir, f"weights-{step}-{trainer.args.process_index}.pt")
    torch.save(trainer.model.state_dict(), path)
    return path


def trainer(experiment, folder, *callbacks, options=None, **settings):
    options = {"experiment": experiment, "save_weights": save_weights} | (options or {})
    options["callbacks"] = [Explorer(experiment), *callbacks]
    usual = {"num_generations": 2, "per_device_train_batch_size": 2, "optim": "sgd", "max_grad_norm": 0}
    return toy.trainer(None, folder, options=options, **usual | settings)


if __name__ == "__main__":
    found = []
    for name, settings in json.loads(sys.argv[2]).items():
        with rollq.Experiment(name) as experiment:
            made = trainer(experiment, Path(sys.argv[1], name), ddp_backend="gloo", **settings)
            made.train()
            found.append(toy.weights(made).tolist())
    print("weights", json.dumps(found))
    torch.distributed.destroy_process_group()
