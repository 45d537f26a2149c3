"""`rollq.local()`, and the tether that holds it."""

import os
import socket
import sys

import psutil
import pytest

import rollq
from rollq import Admin, AsyncAdmin, BufferConfig, InvalidInput, Unavailable
from rollq.worker.tether import Tethered
from tests.support.processes import Process, gone
from tests.support.service import Service, eventually, experience, versions


async def test_a_local_service_keeps_only_a_folder_that_it_was_given(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLQ_DB", f"sqlite:///{tmp_path}/production.db")
    monkeypatch.setenv("ROLLQ_PREFIX", "mine")
    config = BufferConfig(name="b", max_uses=None)
    with rollq.local(tmp_path / "kept", buffers=[config]) as service, Service(url=service.url) as rq:
        rq.producer("b").write([experience(7)])
        with pytest.raises(Unavailable, match="did not start: another worker is using the data folder"):
            rollq.local(tmp_path / "kept").url  # noqa: B018

    async with rollq.local(tmp_path / "kept") as again, rollq.local() as fresh:
        async with AsyncAdmin(url=again.url) as admin:
            assert await admin.list_buffers() == [config]
            assert versions(await admin.query("b")) == [7]
        with Admin(url=fresh.url) as admin:
            assert admin.list_buffers() == []
    assert not fresh.data_dir.exists()
    assert os.listdir(tmp_path) == ["kept"]


def test_a_local_service_ends_with_a_program_that_is_killed(tmp_path):
    program = "import rollq, time; print('at', rollq.local().url, flush=True); time.sleep(600)"
    with Process([sys.executable, "-c", program], "at nats://", env={"TMPDIR": str(tmp_path)}) as owner:
        children = psutil.Process(owner.pid).children(recursive=True)
        assert "nats-server" in [child.name() for child in children]
        owner.kill()
        eventually(lambda: gone(children))


def test_a_mistaken_setting_is_named_as_an_argument():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        service = rollq.local(port=taken.getsockname()[1])
        with pytest.raises(Unavailable, match=r"Choose another port, .* `rollq worker --url"), service:
            pass
    with pytest.raises(InvalidInput, match="did you mean 'stream_bytes'"):
        rollq.local(stream_byte=1)


def test_a_child_that_ignores_the_request_to_stop_is_killed(tmp_path):
    log = tmp_path / "log"
    child = Tethered(["sh", "-c", "trap '' TERM; echo $$; exec sleep 600"], log, grace=1)
    stubborn = psutil.Process(int(eventually(log.read_text)))
    child.stop()
    eventually(lambda: gone([stubborn]))
    assert not child.running
