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
                "reader": None,
                "rank": rank,
            }
            contents = {"items": [list(i[:3]) for i in share], "groups": [[i.uid for i in share]]}
            events.append({"event": "batch", "at": 103, **reader, **contents})
    store["paced"] = list(paced_run(events))
    for buffer, items in store.items():
        stats[buffer] = dict.fromkeys((*checker.STATES, "set_aside", "publish_backlog", "open_slots"), 0)
        stats[buffer] |= dict.fromkeys(("written", "consumed", "served"), len(items))
    return Evidence(events, store, stats, [Outage(["a fault"], 100)])


def paced_run(events):
    """Four groups that are judged, taught and trained on. Yields the stored items."""

    def add(event, client, at, **fields):
        events.append({"event": event, "client": client, "buffer": "paced", "life": 0, "at": at, **fields})

    groups, late = [], {"reward": 0.5, "lesson": 0.25}
    for task, source in enumerate(["math", "code", "math", "math"]):
        group = [
            Stored(3 * task + run + 1, f"e/{task}/{run}/0/paced", "ok", "consumed", tuple(late.items()))
            for run in range(3)
        ]
        yield from group
        groups.append(group)
        write = {"write_id": f"paced/{task}", "version": 0, "source": source}
        add("sent", "explorer", 101, items=[[item.uid, item.digest] for item in group], **write)
        add("confirmed", "explorer", 102, positions=[item.position for item in group], **write)
        for name, value in late.items():
            for event, at in (("offered", 103), ("set", 104)):
                add(event, "judge", at, field=name, values={item.uid: value for item in group})
    for reader, rank, share in (
        ("judge", 0, groups),
        ("teacher", 0, groups),
        (None, 0, groups[:2]),
        (None, 1, groups[2:]),
    ):
        items = [item for group in share for item in group]
        batch = {
            "key": f"{reader}:1",
            "number": 1,
            "reader": reader,
            "rank": rank,
            "began": 104,
            "version": 2,
        }
        batch |= {"items": [list(i[:3]) for i in items], "groups": [[i.uid for i in one] for one in share]}
        add("batch", reader or "trainer", 105, **batch, late={} if reader else {i.uid: late for i in items})


def trained(evidence):
    return evidence.of("batch", "paced")[-1]


def judge_again(evidence, at):
    """Another judge has set a reward, and had that confirmed at this time."""
    offer = evidence.of("offered")[0]
    other = offer | {"values": dict.fromkeys(offer["values"], 1.0), "at": at - 0.5}
    evidence.events += [other, other | {"event": "set", "at": at}]


def relaunch(evidence, at):
    evidence.events.append(trained(evidence) | {"life": 1, "began": at - 0.5, "at": at})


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
        "paced was served 0 times to the main": lambda e: forget(e, "batch", "paced"),
        "0 times to the teacher": lambda e: e.events.remove(e.of("batch", "paced")[1]),
    },
    checker.unnamed_consumers_see_each_item: {
        "never served to the main": lambda e: forget(e, "batch", "unnamed"),
        "never served to the judge": lambda e: e.events.remove(e.of("batch", "paced")[0]),
    },
    checker.ranks_get_equal_shares_of_whole_groups: {
        "broken group": move_a_run,
        "shares of [1] groups": lambda e: forget(e, "batch", "groups"),
    },
    checker.the_first_late_value_wins: {
        "nobody offered": lambda e: forget(e, "offered", "paced"),
        "was overwritten": lambda e: judge_again(e, at=102.5),
        "was trained on with": lambda e: trained(e)["late"].update({"e/3/0/0/paced": {"reward": None}}),
    },
    checker.no_group_is_trained_on_too_late: {"trained on at 3": lambda e: trained(e).update(version=3)},
    checker.batches_follow_the_mix: {"{'math': 4}": lambda e: e.of("sent", "paced")[1].update(source="math")},
    checker.only_replaced_launches_are_fenced: {
        "after it was replaced": lambda e: relaunch(e, at=103),
        "1 launches were fenced": lambda e: read_again(e, "paced", event="fenced"),
        "1 were replaced alive": lambda e: e.outages[0].faults.append(checker.ZOMBIE),
    },
    checker.the_counts_add_up: {
        "1 as open_slots": lambda e: e.stats["paced"].update(open_slots=1),
        "a gap": lambda e: amend(e, position=9),
        "7 as written": lambda e: e.stats["named"].update(written=7),
        "1 as in_flight": lambda e: e.stats["named"].update(in_flight=1),
        "1 as set_aside": lambda e: e.stats["named"].update(set_aside=1),
        "not consumed": lambda e: amend(e, state="ready"),
    },
    checker.no_orphan_remains: {"+1 bytes for named": lambda e: e.surplus.update(named=1)},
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
    judge_again(evidence, at=103.5)
    relaunch(evidence, at=106)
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
