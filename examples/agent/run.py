"""Start rollq, an engine, a gateway and agents, and train the agents' model to use its tool."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
from policy import BOXES, COLOURS
from trainer import train

import rollq

HERE = Path(__file__).parent
STEPS_PER_ROW = 5
LEAST_RISE = 0.1


@contextlib.contextmanager
def started(*arguments, log):
    """A Python process. Yields the last word of the line in which it says that it is ready."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=output, stderr=output, start_new_session=True
        )
    try:
        while not (ready := re.search(r"\bready\b.*?(\S*)\n", log.read_text())):
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.05)
        yield ready[1]
    except rollq.ReadTimeout:
        print(log.read_text(), file=sys.stderr)
        raise
    finally:
        process.terminate()
        process.wait()


def main(stack, steps):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollq-agent-")))

    def start(name, *arguments):
        return stack.enter_context(started(*arguments, log=folder / f"{name}.log"))

    start("rollq", "-m", "rollq", "serve", "--port", "0", "--data-dir", folder, "--url-file", folder / "url")
    while not (folder / "url").exists():
        time.sleep(0.05)
    os.environ["ROLLQ_URL"] = (folder / "url").read_text().strip()
    with rollq.Producer(rollq.BufferConfig(name="questions", kind="task")) as tasks:
        tasks.write([{"box": box, "boxes": BOXES, "colours": COLOURS} for box in BOXES])
    experiment = stack.enter_context(
        rollq.Experiment(
            "boxes", tasks="questions", group_size=16, groups_per_step=4, max_staleness=1, epochs=None
        )
    )
    experiment.config()  # The first call creates it.
    engine = start("engine", HERE / "engine.py")
    gateway = start("gateway", "-m", "rollq", "gateway", "boxes", "--engine", engine, "--port", "0")
    start("explorer", HERE / "explorer.py", "boxes", gateway)

    print(f"agents → gateway at {gateway} → engine at {engine}\n\nstep  reward")
    rewards = []
    for step, reward in enumerate(train(experiment, engine, folder, steps), 1):
        rewards.append(reward)
        if step % STEPS_PER_ROW == 0:
            mean = fmean(rewards[-STEPS_PER_ROW:])
            print(f"{step:4}  {mean:6.2f} {'█' * round(30 * mean)}", flush=True)
    first, last = fmean(rewards[:STEPS_PER_ROW]), fmean(rewards[-STEPS_PER_ROW:])
    if last - first < LEAST_RISE:
        sys.exit(f"The reward did not rise: it went from {first:.2f} to {last:.2f}.")
    print(f"\nThe reward rose from {first:.2f} to {last:.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="training steps (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 2 * STEPS_PER_ROW:
        parser.error(f"--steps must be at least {2 * STEPS_PER_ROW}")
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Settings meant for a real service would point the example at its database.
    for name in [name for name in os.environ if name.startswith("ROLLQ_") and name != "ROLLQ_NATS_SERVER"]:
        del os.environ[name]
    try:
        with contextlib.ExitStack() as stack:
            main(stack, options.steps)
    except KeyboardInterrupt:
        sys.exit(130)
