"""Reading some fields of a record from only the bytes that they need."""

import copy
import dataclasses
import pickle

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollq import Experience, InvalidInput
from rollq.items import codec, layout, records
from tests.items.support import plain

WRITTEN = Experience(
    tokens=torch.arange(3000),
    prompt_length=1000,
    logprobs=torch.rand(2000),
    routed_experts=torch.randint(64, (2999, 24, 8), dtype=torch.uint8),
    multi_modal_inputs={"pixels": torch.rand(50, 50)},
    reward=0.5,
    truncate_status="x" * 2000,
    prompt_text="short",
    response_text="long " * 1000,
    messages=[{"content": "é" * 1000}],
    info={"model_version": np.int64(3), "trace": "y" * 2000},
    metrics={"turns": 2},
    fields={"seed": 7, "score": np.float32(1), "ünï" * 20: torch.rand(2000), "tags": ["a"]}
    | {f"h{n}": torch.rand(300) for n in range(14)},
)
ROW, RECORD = codec.encode(WRITTEN)


def fetch(fields, row=ROW, record=RECORD):
    return b"".join(record[start:stop] for start, stop in layout.ranges(row.layout, row.stored, fields))


def read(fields, joined=None):
    return codec.decode(joined or fetch(fields), ROW.size, fields=fields, layout=ROW.layout)


def test_tokens_alone_take_few_of_the_bytes():
    assert len(fetch(["tokens"])) < ROW.stored / 50
    got = read(["tokens"])
    assert torch.equal(got.tokens, WRITTEN.tokens)
    assert (got.eid, got.prompt_length, got.reward) == (WRITTEN.eid, 1000, 0.5)
    assert (got.info, got.metrics, got.fields) == ({"model_version": 3}, {}, {"seed": 7, "score": 1})
    assert [got.action_mask, got.logprobs, got.routed_experts, got.prompt_text, got.messages] == [None] * 5


@given(st.sets(st.sampled_from([*ROW.fields, "unknown"])))
def test_any_choice_of_fields_reads_the_same_with_and_without_the_layout(fields):
    got = read(fields)
    assert plain(vars(got)) == plain(vars(codec.decode(RECORD, ROW.size, fields=fields)))
    for name in fields - {"unknown"}:
        assert plain((vars(got) | got.fields)[name]) == plain((vars(WRITTEN) | WRITTEN.fields)[name])
    edges = [edge for stretch in layout.ranges(ROW.layout, ROW.stored, fields) for edge in stretch]
    assert edges == sorted(set(edges))


def test_the_whole_record_is_needed_without_a_layout_or_a_choice():
    for described, fields in ((None, ["tokens"]), (ROW.layout, None), (ROW.layout, ROW.fields)):
        assert layout.ranges(described, ROW.stored, fields) == [(0, ROW.stored)]
    assert codec.encode(Experience(tokens=[1] * 1000)).row.layout is None


def test_each_span_is_the_packed_value_of_its_field():
    document = msgpack.unpackb(RECORD[9:])
    spans = layout.parse(ROW.layout, ROW.stored).spans
    assert len(spans) == 22
    for span in spans:
        value = msgpack.unpackb(RECORD[span.offset : span.offset + span.length])
        assert value == (document | document["fields"])[span.name]


def test_a_plain_write_has_a_layout_and_its_default_mask():
    _, (row, record) = records.seal_plain({"tokens": [1, 2, 3], "response_text": "x" * 70_000})
    fields = ["tokens", "action_mask"]
    joined = fetch(fields, row, record)
    assert len(joined) < 200
    assert codec.decode(joined, row.size, fields=fields, layout=row.layout).action_mask.tolist() == [True] * 2


@given(st.integers(0, len(fetch(["logprobs"])) - 1), st.integers(1, 255))
def test_any_changed_or_missing_byte_is_noticed(index, flip):
    joined = bytearray(fetch(["logprobs"]))
    with pytest.raises(InvalidInput, match="checksum"):
        read(["logprobs"], joined[: index or 1])
    joined[index] ^= flip
    with pytest.raises(InvalidInput, match="checksum"):
        read(["logprobs"], joined)


@pytest.mark.parametrize(
    "spans", [[["a", 20, 90, 0]], [["a", 20, 10, 0], ["b", 25, 10, 0]], [["a", -1, 5, 0]], "text"]
)
def test_a_layout_that_does_not_fit_its_record_is_refused(spans):
    with pytest.raises(InvalidInput, match="invalid layout"):
        layout.ranges(msgpack.packb([spans, 0]), 100, ["a"])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, dataclasses.replace, lambda one: pickle.loads(pickle.dumps(one))]
)
@pytest.mark.parametrize("fields", [["tokens"], []])
def test_part_of_an_experience_cannot_be_written_again(duplicate, fields):
    partial = duplicate(read(fields))
    assert partial.action_mask is None
    with pytest.raises(InvalidInput, match="read with fields="):
        codec.encode(partial)


def test_late_fields_are_chosen_by_the_same_rule():
    got = read([])
    for name, value in {
        "verdict": True,
        "why": "text",
        "wanted": [1],
        "priority": 2.0,
        "returns": [1],
    }.items():
        row, record = codec.encode_late(name, value)
        codec.apply_late(got, record, row.size, fields=["wanted"])
    assert (got.priority, got.returns) == (2.0, None)
    assert got.fields == {"seed": 7, "score": 1, "verdict": True, "wanted": [1]}
