import itertools

import duckdb
import pandas as pd
import pytest

import rollq
from rollq.history import follower
from rollq.history.files import Files
from tests.history.conftest import QUESTIONS, rows, start
from tests.support.processes import Process, rollq_command
from tests.support.s3 import BUCKET, S3
from tests.support.service import eventually, group

EVERYTHING = [
    "SELECT COLUMNS(lambda name: true) FROM episodes ORDER BY position",
    "FROM batches ORDER BY number",
    "FROM versions ORDER BY published_at",
]


def answers(run, of=None, queries=(*QUESTIONS, *EVERYTHING)):
    tables = (rollq.sql(of or run.name, query, **run.service.options) for query in queries)
    return [table.to_pylist() for table in tables]


def test_an_archive_answers_as_the_buffer_does(run, tmp_path):
    assert rollq.archive(run.name, tmp_path, **run.service.options) == len(run.episodes)
    assert rollq.archive(run.name, tmp_path, **run.service.options) == 0
    assert answers(run, tmp_path) == answers(run)

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as plain:
        for table in ("episodes", "batches"):
            plain.read_parquet(f"{tmp_path}/{table}/*.parquet").create_view(table)
        assert [plain.sql(query).fetchall() for query in QUESTIONS] == list(map(run.sql, QUESTIONS))
    assert pd.read_parquet(tmp_path / "episodes").reward.sum() == sum(e.reward for e in run.episodes.values())
    tokens = pd.read_parquet(tmp_path / "experiences").tokens.map(len).sum()
    assert tokens == sum(one.tokens for one in run.episodes.values())


def test_on_s3(rq_sqlite, tmp_path, monkeypatch):
    name = rq_sqlite.filled(5)
    rq_sqlite.admin.end(name)
    with S3(tmp_path) as s3:
        quiet = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1"}
        for variable, value in (s3.credentials() | quiet).items():
            monkeypatch.setenv(variable, value)
        place, query = f"s3://{BUCKET}/runs/one", "SELECT sum(version), count(*) FROM episodes"
        assert [rollq.archive(name, place, **rq_sqlite.options) for _ in range(2)] == [5, 0]
        assert rows(rollq.sql(place, query)) == [(10, 5)]
        frame = pd.read_parquet(f"{BUCKET}/runs/one/episodes", filesystem=Files(place).system)
        assert list(frame.version) == [0, 1, 2, 3, 4]
        with pytest.raises(rollq.Unavailable, match="cannot use the archive"):
            rollq.archive(name, "s3://no-such-bucket/run", **rq_sqlite.options)


class Killed(BaseException):
    pass


def test_a_death_at_any_file_beside_retention_loses_and_repeats_nothing(rq, tmp_path, monkeypatch):
    name = rq.buffer(retention_bytes=1)
    producer, consumer = rq.producer(name), rq.consumer(name, name="trainer")
    assert rollq.archive(name, tmp_path, follow=False, **rq.options) == 0
    monkeypatch.setattr(follower, "FILE_EPISODES", 3)
    write, lives = Files.writing, iter(())

    def dying(files, file):
        if next(lives, None) is None:
            raise Killed
        return write(files, file)

    monkeypatch.setattr(Files, "writing", dying)
    for turn in range(7):
        producer.write([one for task in range(3) for one in group(f"{turn}.{task}")])
        consumer.read(groups=3).ack()
        lives = itertools.repeat(1, turn % 5)
        with pytest.raises(Killed):
            rollq.archive(name, tmp_path, follow=False, **rq.options)
    lives = itertools.repeat(1)
    rollq.archive(name, tmp_path, follow=False, **rq.options)

    eventually(lambda: rq.admin.count(name) == 0)
    query = "SELECT position, trained_step FROM episodes ORDER BY position"
    assert rows(rollq.sql(tmp_path, query)) == [(n + 1, n // 6 + 1) for n in range(42)]
    assert list(pd.read_parquet(tmp_path / "experiences").position) == list(range(1, 43))


def test_the_command_follows_until_the_end_and_survives_a_kill(rq_sqlite, tmp_path):
    name = rq_sqlite.filled(4)
    consumer = rq_sqlite.consumer(name)
    consumer.read(2).ack()
    command = rollq_command("archive", name, tmp_path, "--every", "0.05")
    first = Process(command, "", env=rq_sqlite.env).start(wait=False)
    try:
        eventually(lambda: list(tmp_path.glob("episodes/*.parquet")))
    finally:
        first.kill()
    consumer.close()
    rq_sqlite.admin.end(name)
    assert rollq.archive(name, tmp_path, **rq_sqlite.options) == 2
    assert list(pd.read_parquet(tmp_path / "episodes").state) == ["consumed"] * 2 + ["ready"] * 2


def test_checkpoints_keep_rows_out_and_a_deeper_rollback_takes_precedence(rq_sqlite, tmp_path):
    lab, run, trainer = start(rq_sqlite, drop_constant_groups=False)
    run.train(trainer, 6)
    steps = "SELECT max(trained_step) FROM episodes"

    def archived():
        rollq.archive(run.name, tmp_path, follow=False, **rq_sqlite.options)
        return run.sql(steps, tmp_path)[0][0] or 0

    # The checkpoints of steps 4, 5 and 6 are protected.
    eventually(lambda: archived() == 4)
    run.roll_back(1)
    trainer = lab.trainer(run.experiment, 1)
    trainer.publish(1, "1b")
    run.train(trainer, 2, "b")
    trainer.close()
    run.experiment.end()
    rollq.archive(run.name, tmp_path, **rq_sqlite.options)
    assert answers(run, tmp_path) == answers(run)


def test_an_archive_is_of_one_buffer_and_notices_lost_files(rq_sqlite, tmp_path):
    name = rq_sqlite.filled(2)
    rq_sqlite.admin.end(name)
    rollq.archive(name, tmp_path, **rq_sqlite.options)
    with pytest.raises(rollq.InvalidInput, match="another buffer"):
        rollq.archive(rq_sqlite.filled(1), tmp_path, **rq_sqlite.options)
    next(tmp_path.glob("episodes/*")).unlink()
    with pytest.raises(rollq.InvalidInput, match="lost its files"):
        rollq.archive(name, tmp_path, **rq_sqlite.options)
