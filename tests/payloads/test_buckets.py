"""S3 as it is in service: busy for a moment, encrypted, behind a private CA, or another maker's."""

import contextlib
import logging
import time

import pytest
import urllib3

from rollq import InvalidInput, Unavailable
from rollq.client import signed_urls, store_access
from rollq.transport.folder import MARKER
from tests.payloads.front import Front, error
from tests.payloads.support import KMS_KEY, Inside, after, numbers, retire, rollout
from tests.payloads.test_guards import RECORD, commit
from tests.support.s3 import BUCKET
from tests.support.service import Service, unique
from tests.support.wire import Wire


@pytest.fixture(scope="module")
def front(s3, tmp_path_factory):
    with Front(s3[0].port, tmp_path_factory.mktemp("front")) as server:
        yield server


@pytest.fixture(scope="module")
def start(nats, s3, new_store, front, tmp_path_factory):
    @contextlib.contextmanager
    def start(**env):
        store, prefix = new_store("s3"), unique()
        store.env = s3[0].credentials(front.endpoint) | {"AWS_CA_BUNDLE": front.authority} | env
        db = f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/rollq.db"
        with (
            Inside(store, url=nats.url, db=db, prefix=prefix) as worker,
            Service(url=nats.url, prefix=prefix) as rq,
            Wire(rq) as rq.wire,
        ):
            rq.store, rq.worker = store, worker
            yield rq

    return start


@pytest.fixture(scope="module")
def rq(start):
    with start() as service:
        yield service


@pytest.fixture(autouse=True)
def _clients(front, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", front.authority)
    monkeypatch.setattr(signed_urls, "_POLICY", signed_urls._POLICY.new(backoff_max=0))
    yield
    front.heal()


def lose_the_answer(request):
    request.ask_the_store()


def stall(request):
    time.sleep(0.6)
    request.pass_on()


BLIPS = {
    "502": error(502, "BadGateway"),
    "504": error(504, "GatewayTimeout"),
    "400": error(400, "RequestTimeout"),
    "503": error(503, "SlowDown"),
    "early 503": error(503, "SlowDown", early=True),
}


@pytest.mark.parametrize("blip", BLIPS)
def test_a_passing_fault_sends_no_payload_through_the_workers(rq, front, blip, caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    buffer = rq.buffer()
    left = front.fail("PUT", buffer, [BLIPS[blip]] * 14)
    rq.producer(buffer).write([rollout(0, 8_000_000 if "early" in blip else 300_000)])
    assert not left
    assert rq.admin.stats(buffer).store_bytes
    left = front.fail("GET", buffer, [BLIPS[blip]] * 14)
    assert numbers(rq.consumer(buffer, batch_size=1).read()) == [0]
    assert not left
    assert "through the workers" not in caplog.text
    assert "X-Amz-Signature" not in caplog.text


def test_a_body_may_stall_for_longer_than_connecting_may_take(rq, front, monkeypatch):
    buffer, pools = rq.buffer(), signed_urls._pools.__wrapped__
    monkeypatch.setattr(signed_urls, "_CONNECT_SECONDS", 0.3)
    monkeypatch.setattr(signed_urls, "_pools", pools)
    left = front.fail("PUT", buffer, [stall] * 50)
    rq.producer(buffer).write([rollout(0, 20_000_000)], timeout=5)
    assert left
    assert rq.admin.stats(buffer).store_bytes


def test_a_put_whose_answer_is_lost_is_stored_once(rq, front):
    front.fail("PUT", buffer := rq.buffer(), [lose_the_answer])
    rq.producer(buffer).write([rollout(0)])
    assert len(rq.store.objects(buffer)) == 1
    assert numbers(rq.admin.query(buffer)) == [0]


@pytest.mark.parametrize(
    ("status", "code", "state"),
    [(503, "SlowDown", "is busy"), (507, "XMinioStorageFull", "is full"), (403, "QuotaExceeded", "is full")],
)
def test_a_store_that_stays_busy_or_full_is_named_at_the_timeout(rq, front, status, code, state):
    front.fail("PUT", buffer := rq.buffer(), [error(status, code)] * 1000)
    with pytest.raises(Unavailable, match=f"{state}.*HTTP {status} {code}"):
        rq.producer(buffer).write([rollout(0)], timeout=0)
    assert not rq.admin.stats(buffer).written


def test_a_store_that_says_nothing_does_not_outlast_the_timeout(rq, front, monkeypatch):
    monkeypatch.setattr(store_access, "_LEAST_SECONDS", 0.1)
    front.fail("PUT", buffer := rq.buffer(), [stall])
    with pytest.raises(Unavailable, match="did not answer in time"):
        rq.producer(buffer).write([rollout(0)], timeout=0)


def test_a_signed_put_cannot_replace_what_was_confirmed(rq, front):
    reply = rq.wire(buffer := rq.buffer(), "write", reserve=1)
    [(key, url)], headers = reply["addresses"].items(), reply["store"]["headers"]
    with urllib3.PoolManager(ca_certs=front.authority) as http:
        assert http.request("PUT", url, body=bytes(RECORD), headers=headers).status == 200
        rq.wire(buffer, "write", **commit((key, 0, len(RECORD))))
        assert http.request("PUT", url, body=b"late", headers=headers).status == 412
        assert http.request("PUT", url, body=b"late").status in (400, 403)
    assert numbers(rq.admin.query(buffer)) == [7]


def test_rollouts_are_encrypted_with_the_workers_key(start, front):
    with start(AWS_SERVER_SIDE_ENCRYPTION="aws:kms", AWS_SSE_KMS_KEY_ID=KMS_KEY) as rq:
        rq.producer(buffer := rq.buffer()).write([rollout(0)])
        assert numbers(rq.admin.query(buffer)) == [0]
        [name] = rq.store.objects()
        urls = rq.worker.run(rq.worker.keeper.store.addresses("GET", [MARKER, name], 60))
    with urllib3.PoolManager() as http:
        for url in urls:
            direct = url.replace(front.endpoint, f"http://127.0.0.1:{front.target}")
            found = http.request("GET", direct, headers={"Host": f"127.0.0.1:{front.server_port}"}).headers
            assert found["x-amz-server-side-encryption-aws-kms-key-id"].endswith(KMS_KEY)


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({"AWS_CA_BUNDLE": None}, "certificate is not trusted .* set AWS_CA_BUNDLE"),
        ({"AWS_CA_BUNDLE": "missing.pem"}, "cannot load AWS_CA_BUNDLE, missing.pem"),
        ({"AWS_PROFILE": "mistyped"}, r"profile \(mistyped\) could not be found"),
        ({"AWS_SERVER_SIDE_ENCRYPTION": "kms"}, "must be one of AES256"),
        ({"AWS_SERVER_SIDE_ENCRYPTION": "AES256", "AWS_SSE_KMS_KEY_ID": "k"}, "needs .*aws:kms"),
        ({"AWS_SSE_CUSTOMER_KEY_BASE64": "a2V5"}, "every client would need"),
    ],
)
def test_a_setting_that_cannot_work_ends_the_workers_start(start, env, complaint):
    with pytest.raises((Unavailable, InvalidInput), match=complaint), start(**env):
        pass


def test_a_client_that_lacks_the_ca_is_told_so(rq, monkeypatch, caplog):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    rq.producer(rq.buffer()).write([rollout(0)])
    assert "set AWS_CA_BUNDLE" in caplog.text


def test_a_profile_gives_the_keys_the_region_and_the_ca(start, s3, front, tmp_path):
    keys = {name: value for name, value in s3[0].credentials().items() if "KEY" in name}
    lines = [f"{name.lower()} = {value}" for name, value in keys.items()]
    lines += ["region = eu-north-1", f"ca_bundle = {front.authority}"]
    (tmp_path / "config").write_text("\n".join(["[profile training]", *lines]))
    unset = dict.fromkeys([*keys, "AWS_CA_BUNDLE"])
    with start(**unset, AWS_PROFILE="training", AWS_CONFIG_FILE=str(tmp_path / "config")) as rq:
        rq.producer(buffer := rq.buffer()).write([rollout(0)])
        assert rq.store.objects(buffer)
        [url] = rq.wire(buffer, "write", reserve=1)["addresses"].values()
    assert url.startswith(f"{front.endpoint}/{BUCKET}/")
    assert "eu-north-1" in url


def test_objects_are_deleted_from_a_store_that_answers_like_gcs(rq, front):
    buffer, deleted = rq.buffer(retention_bytes=1), []
    for number in range(2):
        rq.producer(buffer).write([rollout(number)])
    missing, _ = rq.store.objects(buffer)
    rq.store.remove(missing)

    def like_gcs(request):
        if request.command == "POST":
            return error(400, "NotImplemented")
        if request.command == "DELETE" and missing in request.path:
            deleted.append(missing)
            return error(404, "NoSuchKey")
        return None

    front.fault = like_gcs
    retire(rq, buffer, [1, 2])
    assert not rq.store.objects(buffer)
    assert deleted
    deleted.clear()
    after(rq, 600)
    assert not deleted
