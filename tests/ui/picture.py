"""Draws docs/viewer.png from a made-up run: python -m tests.ui.picture."""

import random
import re
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from rollq import EID, BufferConfig, Experience, Pace
from tests.support.processes import ROOT, Nats, Worker
from tests.support.service import Service
from tests.ui.browsers import launch
from tests.ui.support import Viewer

NAME, STEPS, RUNS = "train", 40, 4
MIX = {"math": 5, "code": 3, "agent": 2}
ANSWERS = {
    "math": "There are {0} crates with {1} apples each, so I multiply first: {0} * {1} = {2}.",
    "code": "def area(width={0}, height={1}): return width * height  # The test expects {2}.",
    "agent": "I will look up order {2} first, and then check whether the {0} items can ship within {1} days.",
}
OPENINGS = ["", "", "Let me think. ", "Step by step: "]
TOKENS = {"math": 300, "code": 520, "agent": 800}
draw = random.Random(1)


def group(source, version):
    task, a, b = f"{source}-{draw.randrange(10_000)}", draw.randint(11, 40), draw.randint(3, 19)
    solved = [draw.random() < 0.85 - 0.65 * 0.93**version for _ in range(RUNS)]
    return [
        Experience(
            tokens=[1] * int(TOKENS[source] * draw.lognormvariate(0, 0.25)),
            eid=EID(batch=version, task=task, run=run),
            response_text=draw.choice(OPENINGS)
            + ANSWERS[source].format(a, b, a * b + (0 if right else run + 1)),
            reward=float(right),
        )
        for run, right in enumerate(solved)
    ]


def play(rq):
    """Leaves the run under way: a batch in flight, readers behind, and slots open."""
    pace = Pace(groups_per_version=20, max_staleness=2)
    rq.admin.create_buffer(BufferConfig(name=NAME, mix=MIX, pace=pace, requires=["ref_logprobs"]))
    explorers = {source: rq.producer(NAME, source=source) for source in MIX}
    teacher = rq.consumer(NAME, reader="teacher", groups=20, fields=["tokens"])
    tail = rq.consumer(NAME, reader="analytics", batch_size=76)
    trainer = rq.consumer(NAME, name="trainer", groups=20)

    def explore(version, share=1.0):
        for source in draw.sample([one for one, weight in MIX.items() for _ in range(2 * weight)], 20):
            slot = explorers[source].reserve(model_version=version)
            if draw.random() < share:
                slot.write(group(source, version))

    for version in range(STEPS):
        explore(version)
        batch = teacher.read()
        batch.set(ref_logprobs=[[0.0] for _ in batch])
        tail.read()
        if version:
            trainer.read(model_version=version)
    explore(STEPS - 1, share=0.8)
    explore(STEPS, share=0.3)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Nats(folder) as nats,
        Worker(nats.url, f"sqlite:///{folder}/rollq.db"),
        Service(url=nats.url) as rq,
        Viewer(rq, Path(folder)) as viewer,
        sync_playwright() as playwright,
    ):
        page = launch(playwright).new_page(viewport={"width": 1360, "height": 900})
        page.goto(viewer.url)
        play(rq)
        page.goto(f"{viewer.url}/#/{NAME}")
        expect(page.locator(".plot")).to_have_count(3, timeout=60_000)
        expect(page.locator("tbody .preview")).to_have_count(25, timeout=60_000)
        expect(page.locator(".figure", has_text="written/s")).to_contain_text(re.compile("[1-9]"))
        page.screenshot(path=ROOT / "docs/viewer.png")


if __name__ == "__main__":
    main()
