"""Start rollq, two explorers and a trainer, and watch a tiny policy learn to say digits backwards."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.text import Text

import rollq

EXPLORERS = ("explorer-1", "explorer-2")
STEPS_PER_ROW = 10
BAR_WIDTH = 30
# Guessing scores 0.1, and the mean of one row strays from that by about 0.01.
LEAST_RISE = 0.1

console = Console(highlight=False, markup=False)


class Children(contextlib.ExitStack):
    """Python processes that log to `folder`, and are stopped in reverse order on leaving `with`."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._processes = {}

    def start(self, name, *arguments):
        with (self._folder / f"{name}.log").open("w") as log:
            # In a session of its own, Ctrl-C does not reach it before its turn.
            process = subprocess.Popen(
                [sys.executable, *arguments], stdout=log, stderr=log, start_new_session=True
            )
        self.callback(process.wait)
        self.callback(process.terminate)
        self._processes[name] = process

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def check(self):
        for name, process in self._processes.items():
            if process.poll() is not None:
                sys.exit(f"{name} stopped with status {process.returncode}:\n{self.log(name)}")


def serve(children, folder):
    children.start("rollq", "-m", "rollq", "serve", "--port", "0", "--data-dir", folder / "data")
    while not (ready := re.search(r"worker ready on (nats://[\d.]+:\d+)\D", children.log("rollq"))):
        children.check()
        time.sleep(0.05)
    return ready[1]


def read(trainer, children):
    while True:
        children.check()
        with contextlib.suppress(rollq.ReadTimeout):
            return trainer.read(timeout=5)


def show_row(step, reward, staleness, example):
    filled = round(reward * BAR_WIDTH)
    digits = "".join(map(str, example.tokens.tolist()))
    prompt, answer = digits[: example.prompt_length], digits[example.prompt_length :]
    pairs = zip(answer, reversed(prompt), strict=True)
    console.print(
        Text.assemble(
            f"{step:>5}  {reward:6.2f} ",
            ("█" * filled, "cyan"),
            ("·" * (BAR_WIDTH - filled), "dim"),
            f"  {staleness:9.1f}  {prompt} → ",
            *((said, "green" if said == right else "red") for said, right in pairs),
        )
    )


def train(steps, url, folder, children):
    """Return the mean reward of each row of the display."""
    # Here, so that Ctrl-C is handled during the seconds that torch takes to load.
    import torch
    from trainer import Learner, declare

    torch.set_num_threads(1)
    learner = Learner(folder)
    with declare(url) as experiment, experiment.trainer() as trainer, rollq.Admin(url=url) as admin:
        trainer.publish(0, learner.save(0))
        for name in EXPLORERS:
            children.start(name, Path(__file__).with_name("explorer.py"), name, experiment.name, url)

        console.print(f" step  reward {'':{BAR_WIDTH}}  staleness  a rollout", style="bold")
        curve, rewards, ages, sources = [], [], [], Counter()
        for step in range(1, steps + 1):
            batch = read(trainer, children)
            rewards += [rollout.reward for rollout in batch]
            ages += [step - 1 - rollout.info["model_version"] for rollout in batch]
            sources.update(rollout.fields["explorer"] for rollout in batch)
            learner.learn(batch)
            trainer.publish(step, learner.save(step))
            if step % STEPS_PER_ROW == 0 or step == steps:
                curve.append(fmean(rewards))
                show_row(step, curve[-1], fmean(ages), batch[0])
                rewards, ages = [], []
        stats = admin.stats(experiment.name)

    shares = " and ".join(f"{sources[name]:,} from {name}" for name in EXPLORERS)
    console.print(f"\nTrained on {sources.total():,} rollouts: {shares}.")
    console.print(f"Explorers wrote {stats.written:,}, of which {stats.wasted:,} went stale.")
    return curve


def interrupt(*_):
    # A second Ctrl-C must not cut the clean-up short.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80, help="training steps (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    # Settings meant for a real service would point the demo at its database.
    for name in [name for name in os.environ if name.startswith("ROLLQ_") and name != "ROLLQ_NATS_SERVER"]:
        del os.environ[name]

    console.print("A policy learns to say five digits backwards, by GRPO, from scratch.", style="bold")
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="rollq-demo-") as path,
        Children(folder := Path(path)) as children,
    ):
        url = serve(children, folder)
        console.print(f"2 explorers → rollq on {url} → 1 trainer\n", style="dim")
        curve = train(steps, url, folder, children)

    change = f"from {curve[0]:.2f} to {curve[-1]:.2f} in {time.monotonic() - started:.0f} s"
    if curve[-1] - curve[0] < LEAST_RISE:
        sys.exit(f"The reward did not rise: it went {change}.")
    console.print(f"The reward rose {change}.", style="bold green")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        console.print("\nStopped, and cleaned up.")
        sys.exit(130)
