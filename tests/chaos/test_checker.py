"""Each of the checker's properties fails when a sound run's evidence is spoiled in the matching way."""

import copy

import pytest

from tests.chaos import checker
from tests.chaos.checker import Evidence, Outage, Stored
from tests.chaos.journal import Journal, Journals


@pytest.fixture
def evidence():
    """In each buffer, three writes that make two groups, all read after an outage."""
    events, store, stats = [], {}, {}
    for buffer in ("named", "unnamed", "groups"):
        items = store[buffer] = []
        for run in range(3):
            new = [
                Stored(len(items) + task, f"p/{task}/{run}/0/{buffer}", "ok", "consumed") for task in (1, 2)
            ]
            items += new
            write = {"client": f"{buffer}-writer", "buffer": buffer, "write_id": f"{buffer}/{run}"}
            events.append({"event": "sent", "at": 101, "items": [[i.uid, i.digest] for i in new], **write})
            events.append({"event": "confirmed", "at": 102, "positions": [i.position for i in new], **write})
        for n, share in enumerate((items[0::2], items[1::2])):
            rank, number = (n, 1) if buffer == "groups" else (0, n + 1)
            reader = {
                "client": f"{buffer}-{rank}",
                "buffer": buffer,
                "key": f"{buffer}:{number}",
                "rank": rank,
            }
            contents = {"items": [list(i[:3]) for i in share], "groups": [[i.uid for i in share]]}
            events.append({"event": "batch", "at": 103, **reader, **contents})
        stats[buffer] = dict.fromkeys((*checker.STATES, "set_aside", "publish_backlog"), 0)
        stats[buffer] |= {"written": 6, "consumed": 6, "served": 6}
    return Evidence(events, store, stats, [Outage(["a fault"], 100)])


def read_again(evidence, buffer, **changes):
    evidence.events.append(copy.deepcopy(evidence.of("batch", buffer)[0]) | changes)
    return evidence.events[-1]


def forget(evidence, event, buffer):
    evidence.events.remove(evidence.of(event, buffer)[-1])


def amend(evidence, **changes):
    evidence.store["named"][-1] = evidence.store["named"][-1]._replace(**changes)


def append(evidence, **changes):
    evidence.store["named"].append(evidence.store["named"][-1]._replace(position=7, **changes))


def lose(evidence, count):
    del evidence.store["named"][-count:]


def move_a_run(evidence):
    one, other = (batch["groups"][0] for batch in evidence.of("batch", "groups"))
    one[0], other[0] = other[0], one[0]


def delay(evidence, event, at):
    for one in evidence.of(event, "named"):
        one["at"] = at


SPOILERS = {
    checker.confirmed_writes_are_stored_once_and_intact: {
        "is lost": lambda e: lose(e, 2),
        "more than once": append,
        "not stored as it was sent": lambda e: amend(e, digest="flipped"),
        "its receipt says": lambda e: e.of("confirmed")[0].update(positions=[3, 4]),
    },
    checker.no_write_is_partly_visible: {
        "has 2 items": lambda e: (forget(e, "confirmed", "named"), lose(e, 1)),
        "position=9": lambda e: amend(e, position=9),
        "nobody sent": lambda e: append(e, uid="stray"),
    },
    checker.a_number_means_one_batch: {
        "two contents": lambda e: read_again(e, "named")["items"].reverse(),
        "differs from what is stored": lambda e: amend(e, digest="flipped"),
    },
    checker.named_consumers_see_each_item_exactly_once: {
        "named was served 0 times": lambda e: forget(e, "batch", "named"),
        "named was served 2 times": lambda e: read_again(e, "named", key="named:3"),
        "groups was served 2 times": lambda e: read_again(e, "groups", rank=1),
    },
    checker.unnamed_consumers_see_each_item: {"never served": lambda e: forget(e, "batch", "unnamed")},
    checker.ranks_get_equal_shares_of_whole_groups: {
        "broken group": move_a_run,
        "shares of [1] groups": lambda e: forget(e, "batch", "groups"),
    },
    checker.the_counts_add_up: {
        "7 as written": lambda e: e.stats["named"].update(written=7),
        "1 as in_flight": lambda e: e.stats["named"].update(in_flight=1),
        "1 as set_aside": lambda e: e.stats["named"].update(set_aside=1),
        "not consumed": lambda e: amend(e, state="ready"),
    },
    checker.work_resumes_in_time: {
        "resumed 10.5 s after a fault": lambda e: delay(e, "batch", 110.5),
        "named-writer resumed 11.0 s": lambda e: delay(e, "confirmed", 111),
        "resumed inf s": lambda e: delay(e, "sent", 99),
    },
    checker.nothing_fails: {
        "failed: boom": lambda e: read_again(e, "named", event="failed", error="boom"),
        "is stuck": lambda e: e.mishaps.append("a client is stuck"),
    },
}


@pytest.mark.parametrize(
    ("name", "complaint", "spoil"),
    [
        pytest.param(holds.__name__, complaint, spoil, id=complaint)
        for holds in checker.PROPERTIES
        for complaint, spoil in SPOILERS[holds].items()
    ],
)
def test_each_property_can_fail(evidence, name, complaint, spoil):
    assert checker.check(evidence) == {}
    spoil(evidence)
    assert complaint in "\n".join(checker.check(evidence)[name])


def test_what_a_kill_may_cause_is_no_violation(evidence):
    read_again(evidence, "named")
    read_again(evidence, "unnamed", key="successor:1")
    forget(evidence, "confirmed", "named")
    evidence.events.append(evidence.of("sent")[0] | {"write_id": "abandoned", "items": [["never", "ok"]]})
    assert checker.check(evidence) == {}


def test_a_journal_line_counts_once_it_is_whole(tmp_path):
    path, journals = tmp_path / "buffer.client.jsonl", Journals(tmp_path)
    Journal(path).add("first")
    with path.open("ab", buffering=0) as file:
        file.write(b'{"event": "sec')
        assert [event["event"] for event in journals.read()] == ["first"]
        file.write(b'ond"}\n')
        assert [event["event"] for event in journals.read()] == ["first", "second"]
