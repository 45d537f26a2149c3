"""The guarantees, each as a function that yields its violations in the evidence of a run."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

GROUP_SIZE = 3
RANKS = 2
RESUME_SECONDS = 10.0
STATES = ("in_flight", "dropped", "consumed", "held", "stale", "ready")


class Stored(NamedTuple):
    position: int
    uid: str
    digest: str
    state: str


class Outage(NamedTuple):
    faults: list[str]
    ended: float


@dataclass
class Evidence:
    events: list[dict]
    """The clients' journals."""
    store: dict[str, list[Stored]]
    """Each buffer's items, downloaded after the run."""
    stats: dict[str, dict]
    outages: list[Outage] = field(default_factory=list)
    mishaps: list[str] = field(default_factory=list)
    """What the run itself saw go wrong, such as a traceback in a worker's log."""
    elections: list[float] = field(default_factory=list)
    resume_seconds: float = RESUME_SECONDS

    def of(self, event, buffer=None):
        return [e for e in self.events if e["event"] == event and buffer in (None, e["buffer"])]

    def writes(self):
        """Each write that was begun, with the copies of its items that the store has."""
        copies = defaultdict(list)
        for buffer, items in self.store.items():
            for item in items:
                copies[buffer, item.uid].append(item)
        return {
            sent["write_id"]: (
                sent,
                [item for uid, _ in sent["items"] for item in copies[sent["buffer"], uid]],
            )
            for sent in self.of("sent")
        }

    def shares(self, buffer):
        """One delivery of each rank's share of each batch."""
        return list({(batch["key"], batch["rank"]): batch for batch in self.of("batch", buffer)}.values())


def confirmed_writes_are_stored_once_and_intact(evidence):
    writes = evidence.writes()
    for confirmed in evidence.of("confirmed"):
        write_id = confirmed["write_id"]
        sent, stored = writes[write_id]
        positions = [item.position for item in stored]
        if not stored:
            yield f"{write_id} is lost"
        elif len(stored) > len({item.uid for item in stored}):
            yield f"{write_id} is stored more than once, at {positions}"
        elif [[item.uid, item.digest] for item in stored] != sent["items"]:
            yield f"{write_id} is not stored as it was sent"
        elif confirmed["positions"] not in ([], positions):
            yield f"{write_id} is at {positions}, but its receipt says {confirmed['positions']}"


def no_write_is_partly_visible(evidence):
    writes = evidence.writes()
    for write_id, (sent, stored) in writes.items():
        if stored:
            # Positions are given in commit order, so a gap would mean that the write took two commits.
            whole = [(position, *item) for position, item in enumerate(sent["items"], stored[0].position)]
            if [item[:3] for item in stored] != whole:
                yield f"{write_id} has {len(whole)} items, stored as {stored}"
    known = {item for _, stored in writes.values() for item in stored}
    for buffer, items in evidence.store.items():
        yield from (f"nobody sent {item} to {buffer}" for item in items if item not in known)


def a_number_means_one_batch(evidence):
    first = {}
    stored = {(buffer, *item[:3]) for buffer, items in evidence.store.items() for item in items}
    for batch in evidence.of("batch"):
        if first.setdefault((batch["key"], batch["rank"]), batch["items"]) != batch["items"]:
            yield f"batch {batch['key']} came to {batch['client']} with two contents"
        if any((batch["buffer"], *item) not in stored for item in batch["items"]):
            yield f"batch {batch['key']} of {batch['client']} differs from what is stored"


def _times_served(evidence, buffer):
    served = Counter(item[0] for share in evidence.shares(buffer) for item in share["items"])
    return [(item, served[item.position]) for item in evidence.store[buffer]]


def named_consumers_see_each_item_exactly_once(evidence):
    for buffer in ("named", "groups"):
        for item, times in _times_served(evidence, buffer):
            if times != 1:
                yield f"{item.uid} was served {times} times"


def unnamed_consumers_see_each_item(evidence):
    yield from (f"{item.uid} was never served" for item, n in _times_served(evidence, "unnamed") if not n)


def ranks_get_equal_shares_of_whole_groups(evidence):
    members = defaultdict(list)
    for item in evidence.store["groups"]:
        members[_group(item.uid)].append(item.uid)
    sizes = defaultdict(list)
    for share in evidence.shares("groups"):
        sizes[share["key"]].append(len(share["groups"]))
        for group in share["groups"]:
            runs = {uid.split("/")[2] for uid in group}
            if len(runs) != GROUP_SIZE or sorted(group) != sorted(members[_group(group[0])]):
                yield f"batch {share['key']} has the broken group {group}"
    for key, counts in sizes.items():
        if counts != counts[:1] * RANKS:
            yield f"batch {key} has shares of {counts} groups"


def _group(uid):
    return tuple(uid.split("/")[:2])


def the_counts_add_up(evidence):
    """The run ends by reading everything, so every item must be consumed, and counted as such."""
    for buffer, items in evidence.store.items():
        total = len(items)
        expected = dict.fromkeys((*STATES, "set_aside", "publish_backlog"), 0)
        expected |= {"written": total, "consumed": total, "served": total}
        for name, count in expected.items():
            if evidence.stats[buffer][name] != count:
                yield f"{buffer} counts {evidence.stats[buffer][name]} as {name}, not {count}"
        if [(item.position, item.state) for item in items] != [(n + 1, "consumed") for n in range(total)]:
            yield f"{buffer} has a gap in its positions, or an item that is not consumed"


def delays(events, ended, clients):
    """How long after `ended` each client was back at work, going only by writes begun after that.

    A consumer is back once it has read from such a write, and a producer once such a write of its own is
    both confirmed and read. So a batch in hand, or a publish that stays in the stream, does not count.
    """
    events = [event for event in events if event["at"] > ended]
    sent = [event for event in events if event["event"] == "sent"]
    fresh = {event["write_id"] for event in sent}
    authors = {uid: event["client"] for event in sent for uid, _ in event["items"]}
    confirmed, read = defaultdict(list), defaultdict(list)
    for event in events:
        if event["event"] == "confirmed" and event["write_id"] in fresh:
            confirmed[event["client"]].append(event["at"])
        elif event["event"] == "batch":
            for author in {authors[uid] for _, uid, _ in event["items"] if uid in authors}:
                read[author].append(event["at"])
                read[event["client"]].append(event["at"])
                confirmed[event["client"]].append(event["at"])
    return {
        client: max(min(times[client], default=math.inf) for times in (confirmed, read)) - ended
        for client in clients
    }


def recoveries(evidence):
    """For each outage, the client that took longest to resume, and its delay."""
    clients = {event["client"] for event in evidence.events}
    for outage in evidence.outages:
        yield outage, *max(delays(evidence.events, outage.ended, clients).items(), key=lambda pair: pair[1])


def work_resumes_in_time(evidence):
    for outage, client, delay in recoveries(evidence):
        if delay > evidence.resume_seconds:
            yield f"{client} resumed {delay:.1f} s after {' + '.join(outage.faults)}"


def nothing_fails(evidence):
    yield from (f"{event['client']} failed: {event['error']}" for event in evidence.of("failed"))
    yield from evidence.mishaps


PROPERTIES = (
    confirmed_writes_are_stored_once_and_intact,
    no_write_is_partly_visible,
    a_number_means_one_batch,
    named_consumers_see_each_item_exactly_once,
    unnamed_consumers_see_each_item,
    ranks_get_equal_shares_of_whole_groups,
    the_counts_add_up,
    work_resumes_in_time,
    nothing_fails,
)


def check(evidence):
    """The violations, by the name of the property. Empty if all hold."""
    return {holds.__name__: found for holds in PROPERTIES if (found := list(dict.fromkeys(holds(evidence))))}
