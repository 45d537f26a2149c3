"""Searches that go a stretch at a time find what one look at everything would."""

import math
import random
from collections import Counter

import pytest

from rollq import InvalidInput
from rollq.admin.browsing import BatchId, Browser, Search
from rollq.admin.reports import items_of
from rollq.core.filters import STATES
from rollq.core.packing import pack, unpack
from rollq.worker import messages
from rollq.worker.store.managing import amendments, buffers, listing, matching


class Nearby(Browser):
    """Asks the store itself, whose stretches a test can shorten. A reply has room for a few items only."""

    def __init__(self, direct):
        super().__init__()
        self.direct = direct

    async def _ask(self, name, verb, **body):
        body = unpack(pack(body))
        if verb == "count":
            return await self.direct.store.look(
                name, lambda one: listing.count(one, messages.CountItems.parse(body))
            )
        return await self.direct.store.look(
            name, lambda one: listing.page(one, messages.Query.parse(body), 1000)
        )


@pytest.fixture
def buffer(direct):
    """Items in every state, with a gap that retention left. Batch 2 of "t" is open, and batch 3 void."""
    draw, name = random.Random(0), direct.buffer(require_reward=True, retention_bytes=10**9)
    rewards = [None, math.nan, math.inf, -math.inf, -1.0, 0.0, 0.0, 0.5, 1.0, 1.0, 1.0]
    rows = [
        {"task": str(n), "reward": draw.choice(rewards), "model_version": draw.randrange(-1, 4)}
        | {"tokens": draw.randrange(5), "source": draw.choice("ab")}
        for n in range(70)
    ]
    direct.write(name, rows)

    def discard(**filters):
        request = messages.Discard(request_id="r", filters=filters)
        direct.change(name, lambda ledger: amendments.discard(ledger, request))

    discard(position_min=4, position_max=24)
    direct.change(name, lambda ledger: buffers.update(ledger, {"retention_bytes": 0}))
    direct.tidy(name)
    discard(positions=[30, 66])
    consumer = direct.join(name, "t")
    for number in (1, 2, 3):
        direct.read(name, consumer=consumer, number=number, size=7, floor=0)
    direct.settle(name, consumer=consumer, ack=[1], nack=[3])
    return name


def everything(direct, name):
    return items_of(direct.change(name, lambda ledger: listing.page(ledger, messages.Query(), 10**6)))


def test_pages_and_counts_agree_with_a_plain_filter_and_sort(direct, buffer, monkeypatch):
    monkeypatch.setattr(matching, "WALKED", 16)
    monkeypatch.setattr(matching, "PROBED", 4)
    stored, browser, draw = everything(direct, buffer), Nearby(direct), random.Random(1)
    assert {one.state for one in stored} == set(STATES)
    cases = [({"state": state}, lambda one, state=state: one.state == state) for state in STATES] + [
        ({}, lambda one: True),
        (
            {"source": "a", "position_min": 2, "position_max": 60},
            lambda one: one.source == "a" and 2 <= one.position <= 60,
        ),
        (
            {"positions": list(range(0, 99, 5)), "model_version_min": 1},
            lambda one: one.position % 5 == 0 and one.model_version >= 1,
        ),
        ({"group": 40}, lambda one: one.position == 40),
    ]
    for filters, matches in cases:
        wanted = list(filter(matches, stored))
        assert direct.run(browser.count_matches(Search(buffer, filters))) == len(wanted)
        versions = direct.run(browser.count_versions(Search(buffer, filters)))
        assert versions == Counter(one.model_version for one in wanted)
        for sort in (None, "reward", "-reward", draw.choice(["tokens", "-tokens", "-model_version"])):
            search, backwards = Search(buffer, filters, sort=sort), draw.random() < 0.5
            ordered = sorted(wanted, key=search.place_of, reverse=backwards)
            start = draw.randrange(len(ordered))
            past = search.place_of(ordered[start - 1]) if start else None
            found = direct.run(browser.page(search, 7, past, backwards=backwards))
            assert [one.position for one in found] == [one.position for one in ordered[start : start + 7]]


def test_a_batch_is_listed_or_explained(direct, buffer):
    stored, browser = everything(direct, buffer), Nearby(direct)
    for number, state in {1: "consumed", 2: "in_flight"}.items():
        found = direct.run(browser.page(Search(buffer, batch=BatchId("t", number)), 100))
        assert [one.position for one in found] == [one.position for one in stored if one.state == state]
        record = direct.run(browser.batch_record(buffer, BatchId("t", number)))
        assert record == {"items": 7, "acknowledged": number == 1, "undone": False}
    direct.tidy(buffer)
    for number, cause in {1: "retention", 3: "voided", 4: "not been read yet"}.items():
        with pytest.raises(InvalidInput, match=cause):
            direct.run(browser.batch_record(buffer, BatchId("t", number)))
