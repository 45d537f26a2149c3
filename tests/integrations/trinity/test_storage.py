"""The adapter under Trinity-RFT's real classes, without Ray."""

import dataclasses
import datetime
import enum
import json
import logging
import subprocess
import sys
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
import torch
from trinity.buffer import get_buffer_reader
from trinity.buffer.pipelines import ExperiencePipeline
from trinity.buffer.storage.queue import QueueBuffer
from trinity.buffer.storage.sql import SQLExperienceStorage, SQLTaskStorage
from trinity.buffer.task_scheduler import get_taskset_scheduler
from trinity.common.config import StorageConfig
from trinity.common.experience import CustomField, Experience
from trinity.trainer import trainer

import rollq
from rollq.integrations.trinity.config import buffer_config
from rollq.integrations.trinity.sql import import_sql
from tests.integrations.trinity.engine import trained
from tests.integrations.trinity.experiment import PLUGINS, load, rollouts, write_yaml
from tests.support.processes import clean_environment
from tests.support.service import unique

BUFFER = "buffer.trainer_input.experience_buffer"
TASKS = "buffer.explorer_input.taskset"


@pytest.fixture
def rq(rq_sqlite, monkeypatch):
    for name, value in (rq_sqlite.env | PLUGINS).items():
        monkeypatch.setenv(name, value)
    return rq_sqlite


@pytest.fixture
def buffer():
    return unique()


@pytest.fixture
def configure(rq, buffer, tmp_path):
    def configure(settings=None, name="run"):
        usual = {BUFFER: {"name": buffer, "storage_type": "rollq"}}
        return load(write_yaml(tmp_path, name, usual | (settings or {})))

    return configure


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setattr(trainer.Synchronizer, "get_actor", lambda config: AsyncMock())
    # The trainer looks at its read once a second.
    sleep = trainer.asyncio.sleep
    monkeypatch.setattr(trainer, "asyncio", AsyncMock(create_task=trainer.asyncio.create_task))
    trainer.asyncio.sleep = lambda _: sleep(0.01)

    async def train(config, **faults):
        folder = Path(config.checkpoint_job_dir)
        (folder / "faults.json").write_text(json.dumps(faults))
        made = trainer.Trainer(config)
        await made.prepare()
        await made.train()
        return trained(folder)

    return train


async def explore(config, steps, *, end=True):
    pipeline = ExperiencePipeline(config)
    await pipeline.prepare()
    for step in steps:
        await pipeline.process(Experience.serialize_many(step))
    if end:
        await pipeline.close()


def numbered(count):
    """Explorer steps, each from the weights before it."""
    return [rollouts(step, [step, step], version=step - 1) for step in range(1, count + 1)]


def reader(config):
    return get_buffer_reader(config.buffer.trainer_input.experience_buffer)


async def drain(source):
    batches = []
    while True:
        try:
            batches.append(await source.read())
        except StopAsyncIteration:
            return batches


async def test_an_experience_comes_back_whole(configure):
    config = configure({"buffer.train_batch_size": 1})
    sent = Experience(
        eid={"batch": 1, "task": "t", "run": 2, "step": 3},
        tokens=[1, 2, 3, 4],
        prompt_length=2,
        action_mask=[True, False],
        logprobs=[-0.5, -1.0],
        teacher_logprobs=[-0.25, -2.0],
        routed_experts=torch.ones(3, 2, 2, dtype=torch.uint8),
        multi_modal_inputs={"pixel_values": torch.rand(2, 3).bfloat16()},
        reward=0.5,
        response_text="é",
        messages=[{"role": "user", "content": "hi"}],
        metrics={"accuracy": 1.0},
        info={"model_version": 0, "use_count": 1, "task_index": {"index": 4}},
        custom_fields=[CustomField("use_count", "uses", torch.int32)],
    )
    writer = ExperiencePipeline(config).output
    await writer.write([sent])
    await writer.write([])
    [received] = await reader(config).read()
    assert type(received) is Experience
    assert repr(received) == repr(sent)


class Verdict(enum.Enum):
    PASS = "pass"


@dataclasses.dataclass
class Judge:
    verdict: Verdict
    on: datetime.date


async def test_info_that_rollq_cannot_store_is_converted_with_one_warning(configure, caplog):
    config = configure()
    info = {"seen": {3, 1}, "judge": Judge(Verdict.PASS, datetime.date(2020, 1, 2))}
    with caplog.at_level(logging.WARNING, "rollq"):
        await explore(config, [rollouts(step, [0, 1], **info) for step in (1, 2)])
    [warning] = [record.getMessage() for record in caplog.records if record.name.startswith("rollq")]
    assert "info['seen'] is of type set" in warning
    received = (await reader(config).read())[0].info
    assert (received["seen"], received["judge"]) == ([1, 3], {"verdict": "pass", "on": "2020-01-02"})


async def test_only_a_repeat_by_the_same_explorer_is_left_out(configure, rq, buffer):
    await explore(configure(), numbered(2), end=False)
    await explore(configure(), numbered(3), end=False)
    assert rq.admin.count(buffer) == 3 * 4
    await explore(configure({"explorer.name": "second"}), numbered(1))
    assert rq.admin.count(buffer) == 4 * 4
    assert not rq.admin.stats(buffer).ended
    # Serve mode has no step numbers.
    await explore(configure(), [rollouts("", [0]), rollouts("", [0])])
    assert rq.admin.count(buffer) == 5 * 4
    assert rq.admin.stats(buffer).ended


async def test_another_experiment_is_refused_until_the_buffer_is_handed_over(configure, rq, buffer):
    await explore(configure(), numbered(2))
    await reader(configure()).read()
    for start in (ExperiencePipeline, reader):
        with pytest.raises(rollq.InvalidInput, match="trained on by 'tests/run/trainer'"):
            start(configure(name="copy"))
    rq.admin.drop_consumer(buffer, "tests/run/trainer")
    assert len(await drain(reader(configure(name="copy")))) == 2


async def test_priority_order_is_that_of_the_stock_queue(configure):
    config = configure({f"{BUFFER}.replay_buffer": {"enable": True}})
    steps = [rollouts(step, [step, step], version) for step, version in enumerate([2, 5, 1, 4], 1)]
    queue = QueueBuffer.get_queue(config.buffer.trainer_input.experience_buffer)
    for step in steps:
        await queue.put(step)
    await explore(config, steps)
    ours = [[one.eid for one in batch] for batch in await drain(reader(config))]
    assert ours == [[one.eid for one in await queue.get()] for _ in steps]


async def test_replay_serves_each_rollout_up_to_its_limit(configure):
    replay = {
        "enable": True,
        "reuse_cooldown_time": 0,
        "priority_fn": "decay_limit_randomization",
        "priority_fn_args": {"use_count_limit": 2},
    }
    config = configure({f"{BUFFER}.replay_buffer": replay})
    await explore(config, [rollouts(1, [0, 0], version=0), rollouts(2, [0, 0], version=1)])
    batches = await drain(reader(config))
    assert [(batch[0].eid.batch, batch[0].info["use_count"]) for batch in batches] == [
        (2, 1),
        (1, 1),
        (2, 2),
        (1, 2),
    ]


async def test_staleness_control_passes_over_old_rollouts(configure, train):
    config = configure(
        {
            "algorithm.sample_strategy": "staleness_control",
            "algorithm.sample_strategy_args": {"max_staleness": 1},
        }
    )
    await explore(
        config, [rollouts(step, [step, step], version) for step, version in enumerate([0, 0, 0, 1], 1)]
    )
    assert [batch[0][0] for batch in (await train(config)).values()] == [1, 2, 4]


@pytest.mark.parametrize(
    ("faults", "resumes_at"),
    [
        pytest.param({"raise_in": 4}, 4, id="a step raised"),
        pytest.param({"raise_in": 6, "last_saved": 2}, 3, id="the model's checkpoint was not finished"),
        pytest.param({"raise_in": 2, "last_saved": 0}, 1, id="no checkpoint was finished"),
    ],
)
async def test_rollouts_and_expert_data_resume_at_the_step_of_the_model(
    configure, rq, train, faults, resumes_at
):
    experts = rq.buffer()
    rq.producer(experts).write([rollq.Experience(tokens=[100 + number, 0]) for number in range(20)])
    expert_data = {"name": experts, "storage_type": "rollq", "path": rq.options["url"], "schema_type": "sft"}
    config = configure(
        {
            "algorithm.sample_strategy": "mix",
            "buffer.train_batch_size": 8,
            "buffer.trainer_input.auxiliary_buffers.sft_dataset": expert_data | {"total_epochs": 2},
        }
    )
    await explore(config, numbered(7))
    before, after = await train(config, **faults), await train(config)
    assert list(after) == list(range(resumes_at, 8))
    for step, batch in (*before.items(), *after.items()):
        assert [tokens[0] for tokens in batch] == [step] * 4 + [
            100 + (4 * step - 4 + n) % 20 for n in range(4)
        ]


async def test_a_stall_is_a_timeout_and_a_newer_trainer_fences_the_older(configure):
    config = configure({f"{BUFFER}.max_read_timeout": 0.2})
    older = reader(config)
    with pytest.raises(TimeoutError, match="0 ready"):
        await older.read()
    config.buffer.trainer_input.experience_buffer.max_read_timeout = 60
    await explore(config, numbered(2))
    await reader(config).read()
    with pytest.raises(rollq.Fenced):
        await older.read()


def test_options_follow_the_url_and_wrong_ones_are_named(configure, rq, buffer):
    config = configure({f"{BUFFER}.path": rq.options["url"] + "?retention_bytes=1000&order=newest"})
    declared = buffer_config(config.buffer.trainer_input.experience_buffer)
    assert (declared.retention_bytes, declared.order, declared.capacity) == (1000, "newest", 40_000)
    with pytest.raises(rollq.InvalidInput, match="retension"):
        reader(configure({f"{BUFFER}.path": rq.options["url"] + "?retension=1"}))
    with pytest.raises(rollq.InvalidInput, match="priority_fn is 'mine'"):
        reader(configure({f"{BUFFER}.replay_buffer": {"enable": True, "priority_fn": "mine"}}))


@pytest.fixture
def task_sets(rq, tmp_path):
    """The same tasks in a buffer and in a file."""
    tasks = [{"question": number, "hard": number * 3 % 7, "harder": number % 2} for number in range(7)]
    rq.producer(name := rq.buffer(kind="task")).write(tasks)
    (folder := tmp_path / "tasks").mkdir()
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    return {"name": name, "storage_type": "rollq", "path": rq.options["url"]}, {"path": str(folder)}


def contents(batches):
    return [[(task.raw_task, task.index, task.workflow) for task in batch] for batch in batches]


@pytest.mark.parametrize("selectors", [["sequential"], ["shuffle"], ["random", "offline_easy2hard"]])
async def test_task_sets_are_scheduled_and_resumed_as_files_are(configure, task_sets, selectors):
    runs = []
    for storage in task_sets:
        chosen = [{"selector_type": one, "feature_keys": ["hard", "harder"]} for one in selectors]
        sets = [storage | {"data_selector": selector} for selector in chosen]
        config = configure({TASKS: None, f"{TASKS}s": sets, "buffer.total_epochs": 2})
        scheduler = get_taskset_scheduler({}, config)
        await scheduler.read()
        state = json.loads(json.dumps({"latest_iteration": 1, "taskset_states": scheduler.state_dict()}))
        runs.append(contents(await drain(scheduler)))
        assert contents(await drain(get_taskset_scheduler(state, config))) == runs[-1]
    assert len(runs[0]) == 7 * len(selectors) - 1
    assert runs[0] == runs[1]


async def test_every_evaluation_gets_the_whole_set(configure, task_sets):
    [config] = configure(
        {"buffer.explorer_input.eval_tasksets": task_sets[:1]}
    ).buffer.explorer_input.eval_tasksets
    for _ in range(2):
        batches = await drain(get_buffer_reader(config))
        assert [task.raw_task["question"] for batch in batches for task in batch] == list(range(7))


async def test_a_sql_buffer_is_imported_once_and_without_what_was_consumed(rq, buffer, tmp_path):
    database = f"sqlite:///{tmp_path}/old.db"
    old = SQLExperienceStorage(StorageConfig(name="old", path=database, schema_type="experience"))
    await old.write(written := rollouts(1, range(150), version=3, seen={1}))
    await old.read(10)
    tasks = SQLTaskStorage(StorageConfig(name="old_tasks", path=database))
    await tasks.write([{"question": 1}])

    assert [await import_sql(database, "old", buffer) for _ in range(2)] == [290, 0]
    found = rq.admin.query(buffer, limit=None)
    assert [one.tokens.tolist() for one in found] == [one.tokens.tolist() for one in written[:290]]
    assert (found[0].info["model_version"], found[0].info["seen"]) == (3, [1])
    assert await import_sql(database, "old", unique(), consumed=True) == 300
    assert await import_sql(database, "old_tasks", name := unique()) == 1
    assert rq.admin.query(name)[0].raw_task == {"question": 1}
    with pytest.raises(
        rollq.InvalidInput, match=r"no Trinity-RFT buffer 'odl'; it has \['old', 'old_tasks'\]"
    ):
        await import_sql(database, "odl", buffer)
    with pytest.raises(rollq.InvalidInput, match="there is no file"):
        await import_sql(f"{database}x", "old", buffer)
    command = [sys.executable, "-m", "rollq.integrations.trinity", "import-sql", database, "old", unique()]
    assert run(command, **rq.env).stdout.startswith("added 290 items")
    await old.engine.dispose()
    await tasks.engine.dispose()


def run(command, **env):
    return subprocess.run(command, env=clean_environment(**env), capture_output=True, text=True)


def test_another_version_ends_a_job_that_asks_for_rollq():
    folder = run([sys.executable, "-m", "rollq.integrations.trinity", "plugin-dir"]).stdout.strip()
    script = """if True:
        import trinity
        trinity.__version__ = "0.7.0"
        from trinity.buffer import get_buffer_reader
        from trinity.common.config import StorageConfig
        from trinity.utils.plugin_loader import load_plugins
        load_plugins()
        get_buffer_reader(StorageConfig(storage_type="rollq"))
    """
    failed = run([sys.executable, "-c", script], TRINITY_PLUGIN_DIRS=folder)
    assert failed.stderr.endswith("ImportError: rollq supports trinity 0.6.x, and 0.7.0 is installed\n")
