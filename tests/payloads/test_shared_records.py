"""A group's record from end to end: in the database and in a payload store, for every kind of reader."""

import msgpack
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import rollq
from rollq import EID, CorruptItem, Experience, InvalidInput
from rollq.client.upload import split
from rollq.core.limits import PIECE_BYTES
from rollq.items import codec, layout
from rollq.producers.encoding import Contents, Encoding
from rollq.transport.protocol import Entry
from tests.items.overlapping import FIELD_CHOICES, episodes, noise, writes
from tests.items.support import plain, round_trip
from tests.support.proxy import Proxy
from tests.support.service import Service

SQLITE = pytest.mark.parametrize("placed", ["sqlite-folder"], indirect=True)


@pytest.fixture(params=["in the database", "in the store"])
def in_store(request, monkeypatch):
    """Every write goes there, whatever its size."""
    in_store = request.param == "in the store"
    monkeypatch.setattr("rollq.producers.writer.PLACED_WRITE_BYTES", 0 if in_store else 2**40)
    return in_store


@pytest.fixture
def metered(placed, nats):
    """Clients whose traffic is counted in `proxy.moved`."""
    with (
        Proxy(nats.port) as proxy,
        Service(**placed.options | {"url": f"nats://127.0.0.1:{proxy.port}"}) as rq,
    ):
        rq.proxy = proxy
        yield rq


def group(count=8, size=100_000):
    return [
        Experience(
            eid=EID(task="t", run=run),
            tokens=np.concatenate([noise(0, 500, "int32"), noise(run + 1, 1500, "int32")]),
            prompt_length=500,
            routed_experts=noise(run, size),
            info={"model_version": 3},
        )
        for run in range(count)
    ]


def exactly(experience):
    experience.info.pop("use_count", None)
    return plain(vars(experience))


@SQLITE
def test_any_write_reads_back_equal(placed, in_store, tmp_path):
    @settings(max_examples=8, phases=[Phase.generate])
    @given(writes(), FIELD_CHOICES, st.integers(1, 2))
    def check(items, fields, ranks):
        buffer, count = placed.buffer(check_lengths=False), len(items) // ranks * ranks
        with Service(**placed.options) as rq:
            rq.producer(buffer).write(items)
            assert bool(placed.store.objects(buffer)) == in_store

            judged = rq.consumer(buffer, reader="judge", fields=["tokens"]).read(len(items))
            late = {position: noise(position, 500 * position) for position in judged.positions[::2]}
            judged.set(late=[late.get(position) for position in judged.positions])
            for position, value in late.items():
                items[position - 1].fields = items[position - 1].fields | {"late": value}

            def same(batch, chosen):
                wanted = [round_trip(items[position - 1], fields=chosen) for position in batch.positions]
                assert list(map(exactly, batch)) == list(map(exactly, wanted))
                return batch.positions

            options = {
                "name": "trainer",
                "launch": "1",
                "dp_size": ranks,
                "fields": fields and [*fields, "late"],
            }
            batches = [rq.consumer(buffer, dp_rank=rank, **options).read(count) for rank in range(ranks)]
            assert (
                len({position for batch in batches for position in same(batch, options["fields"])}) == count
            )
            for batch in batches:
                batch.ack()
            [replayed] = rollq.replay(buffer, consumer="trainer", **rq.options)
            assert len(same(replayed, None)) == count

            rollq.export(buffer, tmp_path / f"{buffer}.jsonl", **rq.options)
            rollq.load(
                copy := placed.buffer(check_lengths=False),
                tmp_path / f"{buffer}.jsonl",
                kind="experience",
                **rq.options,
            )
            found = {one.eid.uid: exactly(one) for one in rq.admin.query(copy)}
            assert found == {one.eid.uid: exactly(round_trip(one)) for one in items}

    check()


def test_steps_are_stored_and_sent_in_little_more_than_merged_sequences(placed, metered, in_store):
    costs = []
    for items in episodes():
        buffer, before = placed.buffer(), metered.proxy.moved
        metered.producer(buffer).write(items)
        written = metered.proxy.moved
        batch = metered.consumer(buffer).read(groups=1)
        assert list(map(exactly, batch)) == [exactly(round_trip(one)) for one in items]
        objects = sum(placed.store.objects(buffer).values())
        moved = written - before + objects, metered.proxy.moved - written + objects
        costs.append((placed.admin.stats(buffer).bytes, *moved))
    assert max(steps / merged for steps, merged in zip(*costs, strict=True)) < 1.3


@SQLITE
@pytest.mark.parametrize("size", [10_000, 600_000])
def test_a_rank_or_a_reader_of_some_fields_downloads_little_more(
    placed, metered, in_store, size, monkeypatch
):
    buffer, items, from_folder = placed.buffer(), group(size=size), []
    placed.producer(buffer).write(items)
    read = rollq.transport.folder.read
    monkeypatch.setattr(
        "rollq.transport.folder.read", lambda *where: from_folder.append(where[2] - where[1]) or read(*where)
    )

    def downloaded(**options):
        before = metered.proxy.moved + sum(from_folder)
        batch = metered.consumer(buffer, batch_size=8, **options).read()
        return len(batch), metered.proxy.moved + sum(from_folder) - before

    count, moved = downloaded(name="trainer", dp_rank=5, dp_size=8)
    assert count == 1
    assert size < moved < codec.encode(items[5]).row.stored + 10_000
    count, moved = downloaded(reader="judge", fields=["tokens"])
    assert count == 8
    assert moved < 8 * 2000 * 2.25 + 10_000


@SQLITE
def test_a_batch_that_ends_inside_a_group_still_comes_with_its_records(placed):
    buffer, items = placed.buffer(), [one for _ in range(12) for one in group(4, 10)]
    for index, one in enumerate(items):
        one.eid.task = index // 4
    placed.producer(buffer).write(items)
    consumer = placed.wire(buffer, "join")["consumer"]
    assert (
        len(placed.wire(buffer, "read", consumer=consumer, number=1, size=46, shared=True)["records"]) == 12
    )


@SQLITE
def test_an_image_is_stored_once_for_all_the_groups_of_a_write(placed):
    buffer, image, items = placed.buffer(), noise(7, 1_000_000), [*group(4, 10), *group(4, 10), *group(1, 10)]
    for index, one in enumerate(items):
        one.eid.task, one.multi_modal_inputs = str(index // 4), {"types": np.full(3, index), "pixels": image}
    placed.producer(buffer).write(items)
    assert sum(placed.store.objects(buffer).values()) < 1.1 * image.size
    assert list(map(exactly, placed.consumer(buffer).read(9))) == [exactly(round_trip(one)) for one in items]


@SQLITE
def test_tensors_that_two_records_have_in_one_place_are_read_apart(placed):
    buffer, items = placed.buffer(), [*group(2, 400_000), *group(2, 400_000)]
    for one in items[2:]:
        one.eid.task = "u"
    placed.producer(buffer).write(items)
    first, *others = placed.consumer(buffer, fields=["routed_experts"]).read(4)
    first.routed_experts[:] = 0
    assert all(np.array_equal(one.routed_experts, noise(one.eid.run, 400_000)) for one in others)


@SQLITE
def test_damage_to_one_member_names_it_and_spares_the_others(placed):
    buffer = placed.buffer()
    placed.producer(buffer).write(group(4))
    [path] = [placed.store.path / name for name in placed.store.objects(buffer)]
    data = bytearray(path.read_bytes())
    data[data.index(noise(2, 100).tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(CorruptItem, match="position 3 ") as refusal:
        placed.admin.query(buffer)
    placed.admin.discard(buffer, positions=[refusal.value.details["position"]])
    assert [one.eid.run for one in placed.consumer(buffer).read(3)] == [0, 1, 3]


@pytest.mark.parametrize("size", [100, 300_000])
def test_another_client_gets_a_plain_record_for_each_item(placed, in_store, size):
    buffer, items, wire = placed.buffer(), group(4, size), placed.wire
    placed.producer(buffer).write([*items, Experience(tokens=[1, 2])])
    consumer = wire(buffer, "join", name="other")["consumer"]
    batch = wire(buffer, "read", consumer=consumer, number=1, size=5, skip=0)
    entries = [Entry(*one) for one in batch["items"]]

    def fetch(**request):
        return wire(buffer, "fetch", buffer_id=batch["buffer_id"], **request)

    records = [fetch(positions=[one.position])["records"][0] for one in entries]
    assert batch["records"] == (records if size == 100 else [])
    assert [(one.stored, one.layout, one.members) for one in entries] == [
        (len(one), None, 1) for one in records
    ]
    for record, entry, item in zip(records, entries, items, strict=False):
        assert record[:9] == b"\1" + xxh3_64_intdigest(record[9:]).to_bytes(8, "little")
        assert msgpack.unpackb(record[9:]) == msgpack.unpackb(codec.encode(item).record[9:])
        assert entry.size >= codec.encode(item).row.size
    listed = wire(buffer, "query")
    assert [row[listed["fields"].index("stored")] for row in listed["items"]] == list(map(len, records))
    located = fetch(locate=[1, 2, 3, 4, 5])["places"]
    assert [place is not None for place in located] == [False] * 4 + [in_store]
    assert batch["located"] is None or batch["located"]["places"] == located

    wire(buffer, "settle", consumer=consumer, ack=[1])
    again = Entry(*wire(buffer, "replay", name="other", number=1, layouts=True)["items"][2])
    assert (again.stored, again.layout is not None) == (len(records[2]), size > 100)
    ranges = [[3, 0, *ends] for ends in layout.ranges(again.layout, again.stored, ["tokens"])]
    joined = b"".join(fetch(ranges=ranges)["records"])
    assert len(joined) < 10_000
    got = codec.decode(joined, again.size, fields=["tokens"], layout=again.layout)
    assert (got.tokens.tolist(), got.info) == (items[2].tokens.tolist(), {"model_version": 3})
    assert fetch(positions=[3], start=1, stop=2)["records"] == [
        records[2][PIECE_BYTES : 2 * PIECE_BYTES] or None
    ]


@SQLITE
def test_members_whose_rows_take_several_messages(placed, in_store):
    items = [
        Experience(eid=EID(task="t" * 250, batch="b" * 250, run=run), tokens=[run]) for run in range(2500)
    ]
    buffer = placed.buffer()
    placed.producer(buffer).write(items)
    assert [one.tokens.item() for one in placed.consumer(buffer).read(groups=1)] == list(range(2500))


@SQLITE
@pytest.mark.parametrize(
    ("index", "change"),
    [
        (0, {"stored": 0}),
        (0, {"opener": 0}),
        (0, {"layout": b"\2 not a head"}),
        (1, {"opener": 2}),
        (1, {"opener": None}),
        (1, {"task": "another"}),
        (2, {"opener": 1}),
    ],
)
def test_rows_that_do_not_describe_a_shared_record_are_refused(placed, index, change):
    buffer, drafts = placed.buffer(), Contents(group(3, 10)).drafts("experience")
    encoded = list(Encoding(drafts, "experience", 0, False, print, {}))
    for name, value in change.items():
        setattr(encoded[index].row, name, value)
    [part] = split({"write_id": "w", "kind": "experience"}, encoded, 2**20)
    with pytest.raises(InvalidInput):
        placed.wire(buffer, "write", b"".join(part.message()))
    assert placed.counts(buffer) == {}
