"""/healthz, /readyz and the logs, while NATS and the database really come and go."""

import json
import logging
import socket
import subprocess
import sys

import pytest

from rollq import Unavailable
from rollq.core.complaints import Complaints
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from tests.deploy.support import WatchedWorker, get, values
from tests.support.processes import Nats, Postgres, Worker, free_port
from tests.support.service import Service, eventually, unique


def test_readiness_follows_nats_and_the_database_and_liveness_does_not(tmp_path):
    nats, port = Nats(tmp_path), free_port()

    def settles_on(status, text):
        eventually(lambda: get(port, "/readyz") == (status, f"{text}\n"))
        assert get(port, "/healthz") == (200, "ok\n")
        assert get(port, "/metrics")[0] == 200

    def reports_buffers():
        return "rollq_items{" in get(port, "/metrics")[1]

    with Postgres(fsync="off") as postgres:
        settings = {"http_port": port, "buffers": '[{"name": "train"}]', "max_retry_times": 0}
        worker = Worker(nats.url, postgres.create_database(), **settings)
        worker.ready = "waiting for NATS"
        with worker:
            settles_on(503, "starting or stopping")
            with nats:
                settles_on(200, "ok")
                assert reports_buffers()

                postgres.crash()
                settles_on(503, "down: database")
                assert 'rollq_dependency_up{dependency="database"} 0.0' in get(port, "/metrics")[1]
                assert not reports_buffers()
                nats.kill()
                settles_on(503, "down: nats, database")

                postgres.start()
                settles_on(503, "down: nats")
                nats.start()
                settles_on(200, "ok")
                assert reports_buffers()
                assert worker.stop() == 0
    assert "Traceback" not in worker.output


def test_json_logs_are_quiet_until_something_is_wrong(tmp_path, nats):
    prefix = unique("t")
    with (
        WatchedWorker(nats.url, f"sqlite:///{tmp_path}/rollq.db", prefix=prefix) as worker,
        Service(url=nats.url, prefix=prefix) as rq,
    ):
        name = rq.buffer(kind="task")
        rq.producer(name).write([{"a": 1}])
        rq.producer(name).publish([{"a": 2}])
        with rq.consumer(name, wait=True) as consumer:
            assert len(consumer.read(2)) == 2
        assert [worker.get(path)[0] for path in ("/healthz", "/readyz", "/metrics", "/")] == [
            200,
            200,
            200,
            404,
        ]
        assert values(worker.scrape(), "rollq_dependency_up") == [1, 1]
        assert worker.stop() == 0
    entries = [json.loads(line) for line in worker.lines]
    assert [(one["level"], one["message"].split(" on ")[0]) for one in entries] == [
        ("info", "worker ready"),
        ("info", "worker stopped"),
    ]
    assert entries[0].keys() == {"time", "level", "logger", "message"}


def test_a_traceback_or_a_warning_is_one_line_of_json():
    program = """
import logging, warnings
from rollq.worker.monitoring import logs
logs.configure("json", "info")
try:
    1 / 0
except ZeroDivisionError:
    logging.getLogger("rollq.test").exception("two\\nlines")
warnings.warn("careful")
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    error, warning = map(json.loads, output.splitlines())
    assert (error["level"], error["message"]) == ("error", "two\nlines")
    assert "ZeroDivisionError" in error["exception"]
    assert "careful" in warning["message"]


def test_each_kind_of_trouble_is_logged_once(caplog):
    complaints = Complaints(logging.getLogger("rollq.test"))
    for what in ("reads fail", "writes fail") * 100:
        complaints.note(what, OSError("down"))
    logged = [record.getMessage() for record in caplog.records if record.name == "rollq.test"]
    assert logged == ["reads fail: down", "writes fail: down"]


async def test_a_taken_http_port_is_explained(tmp_path, nats):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        db, port = f"sqlite:///{tmp_path}/rollq.db", taken.getsockname()[1]
        with pytest.raises(Unavailable, match="choose another --http-port"):
            async with running_worker(WorkerSettings.load(url=nats.url, db=db, http_port=port)):
                pass
