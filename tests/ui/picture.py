"""Draws docs/viewer.png from a made-up run: python -m tests.ui.picture."""

import contextlib
import random
import re
import tempfile
from itertools import islice
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from rollq import BufferConfig, Experiment
from tests.support.processes import ROOT, Nats, Worker
from tests.support.service import Service
from tests.ui.browsers import launch
from tests.ui.support import Viewer

NAME, STEPS, GROUPS = "run-1", 28, 20
MIX = {"math": 5, "code": 3, "agent": 2}
ANSWERS = {
    "math": "There are {0} crates with {1} apples each, so I multiply first: {0} * {1} = {2}.",
    "code": "def area(width={0}, height={1}): return width * height  # The test expects {2}.",
    "agent": "I will look up order {2} first, and then check whether the {0} items can ship within {1} days.",
}
OPENINGS = ["", "", "Let me think. ", "Step by step: "]
TOKENS = {"math": 300, "code": 520, "agent": 800}
# How often each source is solved at the start, and how much more often at best.
LEARNING = {"math": (0.35, 0.6), "code": (0.2, 0.5), "agent": (0.1, 0.25)}
draw = random.Random(1)


def answer(job):
    (start, gain), a, b = LEARNING[job.source], draw.randint(11, 40), draw.randint(3, 19)
    solved = [draw.random() < start + gain * (1 - 0.92**job.version.step) for _ in job.episodes]
    for episode, right in zip(job.episodes, solved, strict=True):
        text = ANSWERS[job.source].format(a, b, a * b + (0 if right else episode.run + 1))
        reply = {"role": "assistant", "content": draw.choice(OPENINGS) + text}
        length = int(TOKENS[job.source] * draw.lognormvariate(0, 0.25))
        episode.add_turn([1], [1] * length, [-1.0] * length, messages=[reply])
    job.finish([float(right) for right in solved])


def play(rq, stack):
    """Leaves the run under way: a batch in flight, a reader behind, and episodes open."""
    for source in MIX:
        rq.producer(BufferConfig(name=source, kind="task")).write([{"n": n} for n in range(2000)])
    settings = {"mix": MIX, "group_size": 8, "groups_per_step": GROUPS, "max_staleness": 2}
    experiment = stack.enter_context(
        Experiment(NAME, tasks={source: source for source in MIX}, **settings, **rq.options)
    )
    trainer, jobs = stack.enter_context(experiment.trainer(tensors="numpy")), experiment.jobs()
    tail = rq.consumer(NAME, reader="analytics", groups=GROUPS - 1, tensors="numpy")
    trainer.publish(0)
    for _ in range(STEPS):
        for job in islice(jobs, GROUPS):
            answer(job)
        tail.read()
        trainer.publish(trainer.read().step)
    for job in list(islice(jobs, 2 * GROUPS))[: GROUPS + 9]:
        answer(job)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Nats(folder) as nats,
        Worker(nats.url, f"sqlite:///{folder}/rollq.db"),
        Service(url=nats.url) as rq,
        Viewer(rq, Path(folder)) as viewer,
        sync_playwright() as playwright,
        contextlib.ExitStack() as stack,
    ):
        page = launch(playwright).new_page(viewport={"width": 1480, "height": 940})
        page.goto(viewer.url)
        play(rq, stack)
        page.goto(f"{viewer.url}/#/{NAME}")
        expect(page.locator(".plot")).to_have_count(3, timeout=60_000)
        expect(page.locator("tbody .preview")).to_have_count(25, timeout=60_000)
        expect(page.locator(".figure", has_text="written/s")).to_contain_text(re.compile("[1-9]"))
        page.screenshot(path=ROOT / "docs/viewer.png")


if __name__ == "__main__":
    main()
