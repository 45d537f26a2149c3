"""What a worker does with requests that rollq's own clients never send."""

import os
import urllib.error
import urllib.request

import pytest

from rollq import CorruptItem, InvalidInput, Unavailable
from rollq.core.packing import pack, unpack
from rollq.items import codec
from rollq.transport.protocol import new_upload_id
from rollq.worker.ingest.parsing import parse_part
from tests.payloads.support import numbers, rollout
from tests.support.service import unique

ROW, RECORD = codec.encode(rollout(7))


def commit(*extents, row=ROW):
    place = pack((bytes(RECORD[:9]), extents))
    header = {"write_id": unique(), "upload": new_upload_id(), "kind": "experience", "part": 0, "last": True}
    return header | {"rows": [row], "places": [place]}


def reserved(rq, buffer, data=RECORD):
    [key] = rq.wire(buffer, "write", reserve=1)["addresses"]
    if data is not None:
        rq.store.put(f"{buffer}.{key:016x}", bytes(data))
    return key


def test_a_commit_needs_its_object_at_its_size(placed):
    buffer = placed.buffer()
    for data, complaint in ((None, "is missing"), (RECORD[:-1], "bytes, not"), (RECORD + b"!", "bytes, not")):
        with pytest.raises(Unavailable, match=complaint):
            placed.wire(buffer, "write", **commit((reserved(placed, buffer, data), 0, len(RECORD))))
    placed.wire(buffer, "write", **commit((reserved(placed, buffer), 0, len(RECORD))))
    assert numbers(placed.admin.query(buffer)) == [7]


def test_a_late_copy_of_a_commit_gets_its_receipt_though_the_object_is_gone(placed):
    buffer = placed.buffer()
    request = commit((key := reserved(placed, buffer), 0, len(RECORD)))
    receipt = placed.wire(buffer, "write", **request)
    placed.store.remove(f"{buffer}.{key:016x}")
    assert placed.wire(buffer, "write", **request) == receipt == {"first": 1, "count": 1, "duplicate": False}


def test_a_request_reaches_only_the_objects_of_the_buffer_in_its_subject(placed):
    mine, theirs, wire = placed.buffer(), placed.buffer(), placed.wire
    used, waiting = reserved(placed, theirs), reserved(placed, theirs)
    wire(theirs, "write", **commit((used, 0, len(RECORD))))

    for buffer, key in ((mine, used), (mine, waiting), (theirs, used), (theirs, 1)):
        with pytest.raises(Unavailable, match="no longer reserved"):
            wire(buffer, "write", **commit((key, 0, len(RECORD))))
    wire(mine, "write", release=[used, waiting])
    wire(theirs, "write", release=[used])
    located = wire(mine, "fetch", buffer_id=wire(theirs, "describe")["id"], locate=[1])
    assert (located["places"], located["addresses"]) == ([None], {})

    wire(theirs, "write", **commit((waiting, 0, len(RECORD))))
    assert numbers(placed.admin.query(theirs)) == [7, 7]
    assert placed.admin.stats(theirs).store_bytes == 2 * len(RECORD)


@pytest.mark.parametrize("placed", ["sqlite-folder"], indirect=True)
def test_malformed_places_are_refused(placed):
    buffer, size = placed.buffer(), len(RECORD)
    silent = unpack(pack(ROW))[:11]
    for request in (
        commit(),
        commit((1, 0, size - 1)),
        commit((1, 0, size + 5), (1, 10, 5)),
        commit((-1, 0, size)),
        commit(("../rollq.db", 0, size)),
        commit((1, 0, size), row=silent),
        commit((1, 0, size)) | {"rows": [ROW, ROW]},
        {"reserve": 10**6},
        {"release": ["../rollq.db"]},
    ):
        with pytest.raises(InvalidInput):
            placed.wire(buffer, "write", **request)
    with pytest.raises(InvalidInput):
        parse_part(pack(commit((1, 0, size))), published=True)


@pytest.mark.parametrize("placed", ["sqlite-folder"], indirect=True)
def test_a_worker_follows_no_link_and_opens_no_pipe(placed, tmp_path):
    buffer, outside = placed.buffer(), tmp_path / "outside"
    outside.write_bytes(RECORD)
    key = reserved(placed, buffer, None)
    path = placed.store.path / f"{buffer}.{key:016x}"
    path.symlink_to(outside)
    with pytest.raises(Unavailable, match="is missing"):
        placed.wire(buffer, "write", **commit((key, 0, len(RECORD))))
    path.unlink()
    path.write_bytes(RECORD)
    placed.wire(buffer, "write", **commit((key, 0, len(RECORD))))

    for replace in (lambda: path.symlink_to(outside), lambda: os.mkfifo(path)):
        path.unlink()
        replace()
        with pytest.raises(CorruptItem):
            placed.wire(buffer, "fetch", buffer_id=placed.wire(buffer, "describe")["id"], positions=[1])


@pytest.mark.parametrize("placed", ["postgres-s3"], indirect=True)
def test_a_signed_url_is_good_for_one_method_on_one_object(placed):
    buffer, other = placed.buffer(), placed.buffer()
    placed.wire(buffer, "write", **commit((reserved(placed, buffer), 0, len(RECORD))))
    located = placed.wire(buffer, "fetch", buffer_id=placed.wire(buffer, "describe")["id"], locate=[1])
    [url], opener = (
        located["addresses"].values(),
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    with opener.open(url) as response:
        assert response.read() == RECORD
    assert placed.store.env["AWS_SECRET_ACCESS_KEY"] not in str(located)
    for method, address in (("PUT", url), ("DELETE", url), ("GET", url.replace(buffer, other))):
        with pytest.raises(urllib.error.HTTPError, match="403") as refusal:
            opener.open(urllib.request.Request(address, b"" if method == "PUT" else None, method=method))
        refusal.value.close()
