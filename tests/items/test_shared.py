"""The record that a group shares: what it saves, and that each member reads back as it was written."""

import itertools
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollq import EID, Experience, InvalidInput, TooLarge
from rollq.core.limits import MIB
from rollq.items import codec, layout
from rollq.items.shared import format as shared_format
from rollq.items.shared.prefixes import Prefixes
from rollq.items.shared.reading import SharedRecord
from rollq.producers.encoding import Contents, Encoding
from tests.items.overlapping import FIELD_CHOICES, episodes, noise, writes
from tests.items.support import plain, round_trip


def encoding(items, limit=0, skip=False):
    return Encoding(Contents(items).drafts("experience"), "experience", limit, skip, lambda *_: None, {})


def records_of(items, **options):
    """Each record with its opener's row, and the indexes and sizes of its members."""
    found = {}
    for index, (row, record) in enumerate(encoding(items, **options)):
        found.setdefault(index if row.opener is None else row.opener, (row, record, {}))[2][index] = row.size
    return list(found.values())


def stored(items):
    return sum(row.stored for row, _ in encoding(items))


def read(row, record, members, size, fields=None, tensors=None):
    """From only the ranges that the layout asks for. Returns the items, and the bytes that they took."""
    if row.layout is None:
        shared, parts = SharedRecord(record, row.stored, members, fields), {0: record}
    else:
        shared = SharedRecord(row.layout, row.stored, members, fields)
        parts = {start: record[start:stop] for start, stop in shared.ranges()}
    return codec.decode_members(shared, parts, size, tensors=tensors), sum(map(len, parts.values()))


def group(count=8, prompt=500, response=3000, **more):
    return [
        Experience(
            eid=EID(task="t", run=run),
            tokens=np.concatenate([noise(0, prompt, "int32"), noise(run + 1, response, "int32")]),
            prompt_length=prompt,
            logprobs=noise(run, response, "float32"),
            **more,
        )
        for run in range(count)
    ]


@settings(max_examples=60)
@given(writes(), st.data())
def test_any_members_and_fields_read_as_from_records_of_their_own(items, data):
    for row, record, sizes in records_of(items):
        indexes = list(sizes)
        if len(indexes) == 1:
            continue
        members = data.draw(st.lists(st.sampled_from(range(len(indexes))), min_size=1, unique=True))
        options = {
            "fields": data.draw(FIELD_CHOICES),
            "tensors": data.draw(st.sampled_from(["numpy", "torch"])),
        }
        size = sum(sizes[indexes[one]] for one in members)
        got, _ = read(row, record, members, size, **options)
        singles = SharedRecord(record, row.stored, members).singles({0: record}, size)
        for member, one, single in zip(members, got, singles, strict=True):
            item, declared = items[indexes[member]], sizes[indexes[member]]
            assert plain(vars(one)) == plain(vars(round_trip(item, **options)))
            own = codec.encode(item)
            assert msgpack.unpackb(single.record[9:], strict_map_key=False) == msgpack.unpackb(
                own.record[9:], strict_map_key=False
            )
            assert own.row.size <= declared < own.row.size + 1000


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_members_share_no_memory(tensors):
    same = {"messages": [{"content": "x" * 100}], "info": {"a": [1]}, "fields": {"h": noise(1, 70_000)}}
    items = group(3, response=0, routed_experts=noise(0, 300_000), advantages=np.ones(9), **same)
    [(row, record, sizes)] = records_of(items)
    first, *others = read(row, record, range(3), sum(sizes.values()), tensors=tensors)[0]
    for value in (first.tokens, first.routed_experts, first.advantages, first.fields["h"]):
        value[:] = 0
    first.messages[0].clear()
    first.info["a"].clear()
    for one, item in zip(others, items[1:], strict=True):
        assert plain(vars(one)) == plain(vars(round_trip(item, tensors=tensors)))


def test_a_prompt_and_an_image_are_stored_once():
    image, items = noise(9, 500_000), group(prompt=20_000, response=10, prompt_text="why? " * 4000)
    for run, item in enumerate(items):
        item.multi_modal_inputs = {"token_types": np.full(5, run), "pixel_values": image.copy()}
    assert stored(items) < 1.02 * stored(items[:1])


@pytest.mark.parametrize("order", ["by episode", "by step", "backwards"])
@pytest.mark.parametrize("routing", [(2, 2), (48, 8)])
def test_steps_take_little_more_than_merged_sequences(order, routing):
    steps, merged = episodes(routing=routing)
    if order != "by episode":
        steps.sort(key=lambda one: one.eid.step, reverse=order == "backwards")
    assert stored(steps) < 1.3 * stored(merged)
    assert sum(row.size for row, _ in encoding(steps)) > 10 * stored(merged)


@pytest.mark.parametrize("response", [200, 3000])
def test_a_member_or_a_field_takes_little_more_than_its_own_bytes(response):
    items = group(prompt=response // 4, response=response)
    [(row, record, sizes)] = records_of(items)
    for member, item in enumerate(items):
        assert read(row, record, [member], sizes[member])[1] < stored([item]) + 800
    assert read(row, record, range(8), sum(sizes.values()), fields=["logprobs"])[1] < 8 * 4 * response + 800


def test_any_changed_byte_that_is_used_is_noticed():
    [(row, record, sizes)] = records_of(group(3, 20, 30, messages=["x" * 80]))
    for index in range(len(record)):
        changed = bytearray(record)
        changed[index] ^= 1
        with pytest.raises(InvalidInput, match=r"checksum|version"):
            read(row, changed, range(3), sum(sizes.values()))


def test_a_record_cannot_unpack_to_more_than_its_items_declare():
    [(row, record, _)] = records_of(group(2, 1, 0, advantages=np.zeros(100_000)))
    with pytest.raises(InvalidInput, match="more than the size"):
        read(row, record, [0], 1000)


@settings(max_examples=150)
@given(st.data())
def test_a_head_whose_parts_disagree_is_refused_or_harmless(data):
    items = group(3, 2000, 2000, messages=["x" * 80], fields={"a": "y" * 80})
    [(row, record, sizes)] = records_of(items)
    packed, blocks = bytearray(row.layout[13:]), record[len(row.layout) :]
    packed[data.draw(st.integers(0, len(packed) - 1))] = data.draw(st.integers(0, 255))
    try:
        head = shared_format.pack_head(msgpack.unpackb(packed, strict_map_key=False))
    except (ValueError, TypeError):
        return
    try:
        shared = SharedRecord(head, len(head + blocks), [1, 2])
        shared.ranges()
        got = codec.decode_members(shared, {0: head + blocks}, sum(sizes.values()))
    except InvalidInput:
        return
    assert [one.eid.run for one in got] == [1, 2]


def test_a_huge_group_is_split_and_never_held_whole():
    routing = noise(0, MIB + 64)
    items = [
        Experience(eid=EID(task="t", run=run), tokens=[run], routed_experts=torch.from_numpy(routing)[run:])
        for run in range(64)
    ]
    tracemalloc.start()
    try:
        sizes = [row.stored for row, _ in encoding(items).drain()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sizes) > 64 * MIB
    assert peak < 16 * MIB


def test_many_members_go_in_several_records_whose_layouts_stay_small():
    steps, _ = episodes(count=1, steps=1500, turn=4, routing=(1, 1), messages=False)
    for items in (group(300, 10, 100), steps):
        found = records_of(items)
        assert 1 < len(found) < 6
        assert all(len(row.layout) < 100_000 for row, _, _ in found)
        assert sorted(itertools.chain(*(sizes for _, _, sizes in found))) == list(range(len(items)))


@pytest.mark.parametrize("large", [{"response_text": "x" * 9000}, {"routed_experts": noise(0, 9000)}])
@pytest.mark.parametrize("which", [0, 2, 4])
def test_an_oversize_member_is_refused_or_skipped_alone(large, which):
    items = group(5, 10, 10)
    vars(items[which]).update(large)
    with pytest.raises(TooLarge, match=f"experience {which} "):
        list(encoding(items, limit=5000))
    got = []
    for row, record, sizes in records_of(items, limit=5000, skip=True):
        size, shared = sum(sizes.values()), len(sizes) > 1
        got += read(row, record, range(len(sizes)), size)[0] if shared else [codec.decode(record, size)]
    assert [one.eid.run for one in got] == [run for run in range(5) if run != which]


def test_only_the_items_of_one_group_share_a_record():
    names = [("", None), ("", None), ("a", None), ("b", None), ("a", "x"), ("a", None), ("b", None)]
    items = [Experience(eid=EID(task=task), source=source, tokens=[1]) for task, source in names]
    rows = [row for row, _ in encoding(items)]
    assert [row.opener for row in rows] == [None] * 5 + [2, 3]
    assert [(row.stored, row.fields) for row in rows[5:]] == [(0, None)] * 2


def test_a_members_own_record_has_a_layout_of_its_own():
    [(row, record, sizes)] = records_of(group(2, routed_experts=noise(0, 100_000)))
    [(own, single)] = SharedRecord(record, row.stored, [1]).singles({0: record}, sizes[1])
    joined = b"".join(single[start:stop] for start, stop in layout.ranges(own.layout, own.stored, ["tokens"]))
    assert len(joined) < 10_000
    assert len(codec.decode(joined, sizes[1], fields=["tokens"], layout=own.layout).tokens) == 3500


@pytest.mark.parametrize(
    ("versions", "newest"),
    [
        (torch.tensor([3, 5, 4]), 5),
        (np.array([7], "uint8"), 7),
        ([1, 2], 2),
        (torch.tensor([], dtype=torch.int64), None),
        (torch.ones(2, dtype=torch.bfloat16), None),
        ("v2", None),
    ],
)
def test_a_row_has_the_version_of_its_newest_token(versions, newest):
    assert codec.encode(Experience(tokens=[1], fields={"versions": versions})).row.newest_version == newest


def test_a_value_may_begin_with_a_later_members_value_of_another_field():
    text = noise(0, 500).tobytes().hex()
    for first, second in (("prompt_text", "response_text"), ("response_text", "prompt_text")):
        values = [{first: "", second: text + "x" * 50}, {first: text, second: ""}]
        items = [Experience(eid=EID(task="t", run=run), tokens=[1], **one) for run, one in enumerate(values)]
        [(row, record, sizes)] = records_of(items)
        got, _ = read(row, record, [0, 1], sum(sizes.values()))
        assert [{name: getattr(one, name) for name in (first, second)} for one in got] == values


def test_a_member_that_is_turned_away_takes_no_block_that_another_needs():
    prefixes, raw = Prefixes(), noise(0, 100).tobytes()
    for owner in (5, 2):
        prefixes.add([raw], owner)
        prefixes.add_whole(raw, owner)
    assert [block.owner for block in prefixes.blocks] == [2, 2]
