import base64
import contextlib
import os
from unittest import mock

import pytest

from tests.payloads.support import KMS_KEY, BucketStore, FolderStore, Inside
from tests.support.proxy import Proxy
from tests.support.s3 import S3
from tests.support.service import Service, unique
from tests.support.wire import Wire


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with mock.patch.dict(
        os.environ, MINIO_KMS_SECRET_KEY=f"{KMS_KEY}:{base64.b64encode(bytes(32)).decode()}"
    ):
        server = S3(tmp_path_factory.mktemp("s3"))
    with server, Proxy(server.port) as proxy:
        yield server, proxy


@pytest.fixture(scope="session")
def new_store(request, tmp_path_factory):
    def new(kind):
        if kind == "s3":
            return BucketStore(*request.getfixturevalue("s3"))
        return FolderStore(tmp_path_factory.mktemp("payloads") / "store")

    return new


@pytest.fixture(scope="package")
def _deployments(request, nats, new_store, tmp_path_factory):
    started = {}
    with contextlib.ExitStack() as stack:

        def deployment(kind):
            if kind not in started:
                database, _, store_kind = kind.partition("-")
                db = f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/rollq.db"
                if database == "postgres":
                    db = request.getfixturevalue("postgres").create_database()
                store = new_store(store_kind)
                started[kind] = (
                    store,
                    stack.enter_context(Inside(store, url=nats.url, db=db, prefix=unique())),
                )
            return started[kind]

        yield deployment


# The database keeps the account and the store the bytes, and neither knows the other: so two pairs will do.
@pytest.fixture(params=["sqlite-folder", "postgres-s3"])
def placed(request, nats, _deployments, caplog):
    """Like `rq`, with a payload `store`, its `worker` and a `wire`."""
    store, worker = _deployments(request.param)
    with Service(url=nats.url, prefix=worker.settings.prefix) as rq, Wire(rq) as rq.wire:
        rq.store, rq.worker = store, worker
        yield rq
        rq.delete_buffers()
    assert not [record for record in caplog.get_records("call") if record.exc_info]
