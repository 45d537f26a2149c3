"""The programs of docs/training.md and docs/pytorch.md run as printed."""

import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import rollq
from tests.support.service import experience


class Stopped(Exception):
    pass


class Run:
    """The guide's run, with two groups a step. A rollout's tokens tell its prompt and its weights."""

    def __init__(self, page, prompts):
        page.text = page.text.replace("=32", "=2")
        page.run(*page.under("1. Declare the buffers"), prompts=[{"question": n} for n in range(prompts)])
        self.page, self.checkpoints = page, {}
        self._published, self._loaded, self._stopping = None, None, False

    def train(self, steps, *, resume_from=None):
        """Run the trainer beside an explorer. Returns the collated batches."""
        trained, self._stopping = [], False
        with ThreadPoolExecutor(1) as pool:
            explorer = []

            def publish(version):
                self._published = version
                explorer[:] = explorer or [pool.submit(self._explore)]

            names = {
                "steps": steps,
                "pad_token_id": 0,
                "train_step": trained.append,
                "publish_weights": publish,
                "load_checkpoint": lambda: self.checkpoints.get(resume_from),
                "save_checkpoint": lambda saved: self.checkpoints.update({saved["version"]: saved}),
            }
            try:
                exec(*self.page.under("3. Train"), names)
            finally:
                self._stopping = True
                explorer[0].result()
        return trained

    def _explore(self):
        names = {"latest_version": self._latest, "load_weights": self._load, "generate": self._generate}
        try:
            exec(*self.page.under("2. Explore"), names)
        except Stopped:
            pass
        except Exception:
            # The trainer would otherwise wait for half an hour.
            rollq.Admin().end(self.page.buffers["rollouts"])
            raise

    def _latest(self):
        if self._stopping:
            raise Stopped
        return self._published

    def _load(self, version):
        self._loaded = version

    def _generate(self, task):
        prompt = [task["question"], self._loaded]
        return [
            SimpleNamespace(prompt_ids=prompt, response_ids=[run], logprobs=[-1], reward=run)
            for run in (0, 1)
        ]


def groups(trained):
    """The prompt and the model version of each group."""
    return [tuple(row[:2]) for padded in trained for row in padded.tokens[::2].tolist()]


@pytest.fixture
def guide(open_page):
    return open_page("training.md", "prompts", "rollouts")


def test_the_run_wastes_nothing_and_resumes_with_the_same_batches(guide, rq_sqlite):
    run = Run(guide, prompts=8)
    first = run.train(3)
    # No checkpoint has been saved yet.
    trained = run.train(12)
    assert groups(trained[:3]) == groups(first)
    assert groups(run.train(12, resume_from=10)) == groups(trained[10:])

    assert sorted(prompt for prompt, _ in groups(trained)) == sorted([*range(8)] * 3)
    assert all(version >= index // 2 - 2 for index, (_, version) in enumerate(groups(trained)))
    assert trained[0].advantages.sign().tolist() == [[-1], [1], [-1], [1]]
    assert rq_sqlite.counts(guide.buffers["rollouts"]) == {"consumed": 48}


def test_the_loss_and_the_data_set(open_page, rq_sqlite):
    page = open_page("pytorch.md", "rollouts")
    page.text = page.text.replace("=32", "=1")
    pace = rollq.Pace(groups_per_version=1, max_staleness=0)
    with rollq.Producer(rollq.BufferConfig(name=page.buffers["rollouts"], pace=pace)) as producer:
        batch = [
            experience(version, task=version, length=3, logprobs=[-math.log(4)] * 2, advantages=[2.0] * 2)
            for version in range(11)
        ]
        producer.write(batch)
    rq_sqlite.admin.end(page.buffers["rollouts"])

    def uniform(input_ids, **_):
        return SimpleNamespace(logits=torch.zeros(*input_ids.shape, 4))

    tokenizer = SimpleNamespace(pad_token_id=0)
    page.run(*page.under("Collate"), batch=batch, model=uniform, tokenizer=tokenizer, device="cpu")
    assert page.names["loss"].item() == pytest.approx(-2)

    trained, saved = [], []
    page.run(*page.under("The data set"), train_step=trained.append, save_checkpoint=saved.append)
    assert len(trained) == 11
    assert [(one["version"], one["rollouts"]["next"]) for one in saved] == [(10, 11)]
