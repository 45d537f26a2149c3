"""The code in the docs of 0.2.0 runs, and the names in its reference exist."""

import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import pandas
import pytest
import torch

import rollq
from tests.support.processes import rollq_command
from tests.support.service import experience, group, versions
from tests.upgrade import names, toy_model


class Page:
    """Runs blocks of code as a reader would who pastes them into one session."""

    def __init__(self, path):
        self.name, self.names = path.name, {}
        self.blocks = re.findall(r"(?s)```python\n(.*?)```", path.read_text())
        self.unused = set(range(len(self.blocks)))

    def run(self, *indexes, **given):
        """`given` are the names that the page leaves to its reader."""
        self.names |= given
        for index in indexes:
            self.run_in(self.names, index)
        return SimpleNamespace(**self.names)

    def run_in(self, namespace, index):
        self.unused.discard(index)
        exec(compile(self.blocks[index], f"{self.name}, block {index}", "exec"), namespace)

    def shrink(self, old, new):
        """For sizes and pauses that would make a test slow. Changes to the API belong in upgrade_steps.py."""
        assert any(old in block for block in self.blocks)
        self.blocks = [block.replace(old, new) for block in self.blocks]


@pytest.fixture
def page(request, released, admin):
    """The page that the test is named after. The test must run all of its code."""
    name = request.node.name.removeprefix("test_")
    page = Page(released / ("README.md" if name == "readme" else f"docs/{name}.md"))
    yield page
    assert not page.unused


def fill(name, items, **config):
    with rollq.Producer(rollq.BufferConfig(name=name, **config)) as producer:
        producer.write(items)


def test_every_page_has_a_test(released):
    assert {f"test_{path.stem}" for path in released.glob("docs/*.md")} <= set(globals())


def test_the_names_in_the_reference_exist(released):
    assert set((released / "names.txt").read_text().splitlines()) - set(names.offered()) == set()


def test_the_commands_in_the_reference_exist():
    commands = {
        "": "serve worker status query ui buffers load export pipeline",
        "buffers": "list show create update delete end reset discard drop-consumer drop-reader",
        "pipeline": "run",
    }
    for parent, children in commands.items():
        listed = re.findall(
            r"[\w-]+", subprocess.check_output(rollq_command(*parent.split(), "--help"), text=True)
        )
        assert set(children.split()) <= set(listed)


def test_readme(page, capsys):
    page.run(0)
    assert capsys.readouterr().out == "1 [0.0, 1.0, 0.0, 1.0]\n"


def test_tutorial(page, capsys):
    page.shrink("time.sleep(1)", "pause(step)")
    page.run(0, 0)
    assert capsys.readouterr().out == "stored\nalready stored\n"

    def crash(step):
        if step == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        page.run(1, pause=crash)
    killed = capsys.readouterr().out.splitlines()
    page.run(1, pause=lambda _: None)
    resumed = capsys.readouterr().out.splitlines()
    assert resumed[:2] == killed[5:]
    assert resumed[-1].startswith("batch 12: tasks [22, 23]")


def test_concepts(page):
    config = rollq.BufferConfig(name="train")
    with rollq.Producer(config) as producer, rollq.Consumer(config) as consumer:
        ran = page.run(0, 1, producer=producer, consumer=consumer, experiences=group("a", 5, runs=64))
    assert list(ran.receipt.positions) == ran.batch.positions == list(range(1, 65))


def test_data(page, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("train.jsonl").write_text('{"question": "2 + 2"}\n{"question": "3 + 3"}\n')
    fill("train", [experience(reward=reward) for reward in (0.0, 1.0)])
    ran = page.run(0, rollq=rollq)
    assert (ran.result.stored, ran.result.already_stored, ran.result.name, ran.count) == (
        2,
        0,
        "train.jsonl",
        1,
    )
    rollq.export("train", "best.jsonl", reward_min=0.9)
    page.run(1, pandas=pandas, datasets=datasets)
    assert pandas.read_parquet("best.parquet")["reward"].tolist() == [1.0]


def test_judges(page, admin, capsys):
    page.run(0)
    assert admin.stats("rollouts").held == 8
    # So that the loops end.
    admin.end("rollouts")
    trained, logged = [], []
    page.run(
        *range(1, 8),
        score=lambda rollout: float(rollout.eid.run),
        logprobs=lambda tokens, prompt_length: -tokens[prompt_length:].float(),
        train_step=lambda *tensors: trained.extend(tensor.tolist() for tensor in tensors),
        log_rewards=logged.extend,
    )
    assert trained == [[[1, 2, 3, 0], [1, 2, 3, 1]] * 4, [0, 1] * 4, [[-3, 0], [-3, -1]] * 4]
    assert logged == [0, 1] * 4
    assert capsys.readouterr().out == f"1 {[0.0, 1.0] * 4}\n"
    assert [step.reward for step in admin.query("episodes")] == [1] * 3


def test_pacing(page, admin, capsys):
    trained = []
    slot = page.run(0, 1, train_step=trained.append).slot
    assert (slot.model_version, slot.buffer, slot.source) == (0, "paced", None)
    assert [versions(batch) for batch in trained] == [[0] * 16] * 2

    fill("rollouts", [experience(0, length=9), experience(5, length=3)])
    with rollq.Consumer("rollouts") as consumer:
        consumer.read(1, min_model_version=1).ack()
        page.run(2, admin=admin)
    assert capsys.readouterr().out.splitlines() == [
        "consumed 1 rollouts of 3.0 tokens on average",
        "stale 1 rollouts of 9.0 tokens on average",
    ]
    assert [one.priority for one in page.run(4).batch] == [3, 2]
    # These make their own assertions.
    page.run(3, 5, 6)


def test_pipeline(page, admin):
    ran = page.run(*range(5))
    assert [one.source for one in admin.query("paced")] == ["math"] * 2
    assert [item.priority for item in admin.list_items("prompts")] == [0.05, 1]
    assert [sample["reward"] for sample in ran.samples] == [0, 1]
    assert ran.DropLong(max_tokens=2).process(ran.rollouts) == ([], {"filtered_count": 3})


def test_pytorch(page, admin):
    page.shrink("groups=32", "groups=1")
    per_token = {"logprobs": [-math.log(4)] * 2, "advantages": [2.0] * 2}
    batch = [experience(version, task=version, length=3, **per_token) for version in range(11)]
    fill("rollouts", batch, pace=rollq.Pace(groups_per_version=1, max_staleness=0))
    admin.end("rollouts")

    def uniform(tokens, attention_mask, position_ids):
        return SimpleNamespace(logits=torch.zeros(*tokens.shape, 4))

    ran = page.run(0, batch=batch, model=uniform, tokenizer=SimpleNamespace(pad_token_id=0), device="cpu")
    assert ran.loss.item() == pytest.approx(-2)
    trained, saved = [], []
    page.run(1, train_step=trained.append, save_checkpoint=saved.append)
    assert (len(trained), [one["version"] for one in saved]) == (11, [10])


def test_systems(page, capsys, request):
    ran = page.run(0, 1)
    assert capsys.readouterr().out == "{'prompt': '2 + 2'}\n"
    assert {"url", "data_dir", "log"} <= set(dir(ran.service))
    ran.test_my_explorer(request.getfixturevalue("rollq_service"))


class Stopped(Exception):
    pass


def train_beside_an_explorer(page, steps, checkpoints):
    """The guide's run. Returns the prompt and the model version of each group that was trained on."""
    state, trained = SimpleNamespace(published=None, loaded=None, explorer=None, stopping=False), []

    def latest_version():
        if state.stopping:
            raise Stopped
        return state.published

    def generate(task):
        prompt = [task["question"], state.loaded]
        return [SimpleNamespace(prompt_ids=prompt, response_ids=[n], logprobs=[-1], reward=n) for n in (0, 1)]

    def explore():
        given = {"latest_version": latest_version, "generate": generate}
        try:
            page.run_in({**given, "load_weights": lambda version: setattr(state, "loaded", version)}, 1)
        except Stopped:
            pass
        except Exception:
            # The trainer would otherwise wait for half an hour.
            with rollq.Admin() as admin:
                admin.end("rollouts")
            raise

    def publish_weights(version):
        state.published, state.explorer = version, state.explorer or threads.submit(explore)

    with ThreadPoolExecutor(1) as threads:
        try:
            page.run(
                2,
                steps=steps,
                pad_token_id=0,
                train_step=trained.append,
                publish_weights=publish_weights,
                load_checkpoint=lambda: checkpoints and checkpoints[0],
                save_checkpoint=checkpoints.append,
            )
        finally:
            state.stopping = True
            if state.explorer:
                state.explorer.result()
    return [tuple(row[:2]) for padded in trained for row in padded.tokens[::2].tolist()]


def test_training(page, admin):
    page.shrink("=32", "=2")
    page.shrink("max_uses=3", "max_uses=1")
    # Just enough, so that the run can finish again only with the prompts that the rollback resets.
    page.run(0, prompts=[{"question": number} for number in range(32)])
    checkpoints = []
    first = train_beside_an_explorer(page, 16, checkpoints)
    assert sorted(prompt for prompt, _ in first) == list(range(32))
    assert train_beside_an_explorer(page, 16, checkpoints) == first[20:]

    page.run(3, version=10)
    newer = {prompt for prompt, version in first if version > 10}
    assert {int(one.tokens[0]) for one in admin.query("rollouts", state="dropped")} == newer != set()
    again = train_beside_an_explorer(page, 16, checkpoints)
    assert sorted(prompt for prompt, _ in first[:20] + again) == list(range(32))

    ran = page.run(4, 5, launch=rollq.new_launch(), rank=0, world_size=2)
    with ran.consumer:
        ran.consumer.load_state_dict(checkpoints[0]["rollouts"])
        assert len(ran.consumer.read(model_version=10).groups) == 1
    assert ran.config.group_size == 8


def test_trl(page, admin, tmp_path):
    from transformers import TrainerCallback

    page.shrink("max_steps=500", "max_steps=2, use_cpu=True, bf16=False, report_to='none'")
    # These are not the model's own log-probabilities, so they must be from older weights.
    per_token = {"length": 4, "logprobs": [toy_model.LOGPROB] * 3}
    fill("rollouts", [experience(-1, task=n // 8, run=n % 8, reward=n % 2, **per_token) for n in range(32)])
    trainer = page.run(0, model=toy_model.save(tmp_path / "model")).trainer
    assert trainer.state.global_step == 2
    assert admin.stats("rollouts").served == 32

    published = []
    given = {"TrainerCallback": TrainerCallback, "BufferConfig": rollq.BufferConfig, "Pace": rollq.Pace}
    ran = page.run(1, 2, publish_weights=lambda model, version: published.append(version), **given)
    ran.Publish().on_step_end(trainer.args, trainer.state, trainer.control, trainer.model)
    assert published == [2]
