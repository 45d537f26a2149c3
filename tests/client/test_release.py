"""A client refuses the workers of another release, before they have changed anything."""

import tomllib

import pytest

from rollq import Admin, BufferConfig, ReleaseMismatch
from rollq.core.packing import pack
from rollq.transport import protocol
from tests.support.processes import ROOT
from tests.support.service import experience, unique


def test_the_release_is_that_of_the_package():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert version.startswith(f"{protocol.RELEASE}.")


@pytest.mark.parametrize(
    ("reply", "theirs"),
    [
        ({"result": {"id": 1, "features": ["launches"]}}, "0.2 or earlier"),
        ({"error": {"code": "unavailable", "message": "", "details": {}, "retry": True}}, "0.2 or earlier"),
        ({"release": "7.1", "result": ["of another shape"]}, "7.1"),
    ],
)
def test_the_error_names_both_releases(reply, theirs):
    with pytest.raises(
        ReleaseMismatch, match=f"is rollq {protocol.RELEASE}, .* runs rollq {theirs}; upgrade"
    ):
        protocol.unpack_reply(pack(reply))


def test_a_first_call_is_refused_and_changes_nothing(rq_sqlite, monkeypatch):
    name, missing = rq_sqlite.buffer(), unique()
    rq_sqlite.producer(name).write([experience()])
    before = rq_sqlite.admin.stats(name)
    with monkeypatch.context() as patch, Admin(**rq_sqlite.options) as admin:
        patch.setattr(protocol, "RELEASE", "7.1")
        producer, consumer = rq_sqlite.producer(name), rq_sqlite.consumer(name, batch_size=1)
        for call in (
            admin.list_buffers,
            lambda: admin.end(name),
            lambda: admin.discard(name, position_min=1),
            lambda: admin.create_buffer(BufferConfig(name=missing)),
            lambda: producer.write([experience()]),
            lambda: producer.publish([experience()]),
            consumer.read,
        ):
            with pytest.raises(ReleaseMismatch):
                call()
    after = rq_sqlite.admin.stats(name)
    assert (after.written, after.ready, after.ended, after.consumers) == (before.written, 1, False, 0)
    assert after.publish_backlog == 0
    assert missing not in [config.name for config in rq_sqlite.admin.list_buffers()]
