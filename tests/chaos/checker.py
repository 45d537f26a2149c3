"""The guarantees, each as a function that yields its violations in the evidence of a run."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rollq import Pace

GROUP_SIZE = 3
RANKS = 2
PACE = Pace(groups_per_version=4, max_staleness=2)
# No batch can have these shares exactly, so the schedule has to even them out.
MIX = {"math": 2, "code": 1}
LATE_FIELDS = ("reward", "lesson")
SHORT_LEASE = 4.0
"""Of slots and judges. Work on the paced buffer waits for those of the dead to run out."""
RESUME_SECONDS = 10.0
ZOMBIE = "freeze, replace and thaw the trainer"
STATES = ("in_flight", "dropped", "consumed", "held", "stale", "ready")


class Stored(NamedTuple):
    position: int
    uid: str
    digest: str
    state: str
    late: tuple = ()
    """The name and value of each late field."""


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
    ended: float = math.inf
    """When the buffers were ended."""
    surplus: dict[str, int] = field(default_factory=dict)
    """For each buffer, the bytes in the payload store beyond those that its items need."""
    expired_slots: list[str] = field(default_factory=list)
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

    def shares(self, buffer, reader=None):
        """The first delivery of each rank's share of each batch."""
        batches = sorted(self.of("batch", buffer), key=lambda batch: -batch["at"])
        return list({(one["key"], one["rank"]): one for one in batches if one["reader"] == reader}.values())

    def origins(self):
        """For each uid of the paced buffer, the event of its write."""
        return {uid: sent for sent in self.of("sent", "paced") for uid, _ in sent["items"]}

    def left_over(self, buffer):
        """The uids that may stay unserved: a stale group for each write that came after its slot's lease
        had run out, and so was one more than planned.
        """
        if buffer != "paced" or buffer not in self.store:
            return []
        origins, shares = self.origins(), self.shares(buffer)
        floor = max((share["version"] for share in shares), default=0) - PACE.max_staleness
        unserved = [item.uid for item, times in _times_served(self, buffer) if not times]
        stale = [uid for uid in unserved if origins[uid]["version"] < floor]
        late = sum(sent.get("slot") in self.expired_slots for sent in origins.values())
        return stale * (len(stale) <= late)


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


def _times_served(evidence, buffer, reader=None):
    served = Counter(item[0] for share in evidence.shares(buffer, reader) for item in share["items"])
    return [(item, served[item.position]) for item in evidence.store.get(buffer, ())]


def named_consumers_see_each_item_exactly_once(evidence):
    for buffer, reader in (("named", None), ("groups", None), ("paced", None), ("paced", "teacher")):
        excused = [] if reader else evidence.left_over(buffer)
        for item, times in _times_served(evidence, buffer, reader):
            if times != 1 and item.uid not in excused:
                yield f"{item.uid} was served {times} times to the {reader or 'main'} reader"


def unnamed_consumers_see_each_item(evidence):
    for buffer, reader in (("unnamed", None), ("paced", "judge")):
        for item, times in _times_served(evidence, buffer, reader):
            if not times:
                yield f"{item.uid} was never served to the {reader or 'main'} reader"


def ranks_get_equal_shares_of_whole_groups(evidence):
    members = defaultdict(list)
    for item in (*evidence.store.get("groups", ()), *evidence.store.get("paced", ())):
        members[_group(item.uid)].append(item.uid)
    sizes = defaultdict(list)
    for share in evidence.shares("groups") + evidence.shares("paced"):
        sizes[share["key"]].append(len(share["groups"]))
        for group in share["groups"]:
            runs = {uid.split("/")[2] for uid in group}
            if len(runs) != GROUP_SIZE or sorted(group) != sorted(members[_group(group[0])]):
                yield f"batch {share['key']} has the broken group {group}"
    for key, counts in sizes.items():
        # Only a short batch, at the end, may fail to divide.
        if len(counts) != RANKS or max(counts) - min(counts) > (sum(counts) < PACE.groups_per_version):
            yield f"batch {key} has shares of {counts} groups"


def _group(uid):
    return tuple(uid.split("/")[:2])


def the_first_late_value_wins(evidence):
    """No value is offered twice, so each tells which call set it, and for which item."""
    offered, confirmed = {}, defaultdict(lambda: math.inf)
    for event in evidence.of("offered"):
        offered |= {(uid, event["field"], value): event["at"] for uid, value in event["values"].items()}
    for event in evidence.of("set"):
        for uid in event["values"]:
            confirmed[uid, event["field"]] = min(confirmed[uid, event["field"]], event["at"])
    stored = {item.uid: dict(item.late) for item in evidence.store.get("paced", ())}
    for uid, values in stored.items():
        for name, value in values.items():
            if (uid, name, value) not in offered:
                yield f"{uid} has the {name} {value}, which nobody offered for it"
            elif offered[uid, name, value] > confirmed[uid, name]:
                yield f"the {name} of {uid} was overwritten"
    for batch in evidence.of("batch", "paced"):
        for uid, values in batch.get("late", {}).items():
            if values != stored.get(uid):
                yield f"{uid} was trained on with {values}, but is stored with {stored.get(uid)}"


def no_group_is_trained_on_too_late(evidence):
    origins = evidence.origins()
    for batch in evidence.of("batch", "paced"):
        for _, uid, _ in batch["items"] if batch["reader"] is None else ():
            if origins[uid]["version"] < batch["version"] - PACE.max_staleness:
                yield f"{uid} of version {origins[uid]['version']} was trained on at {batch['version']}"


def batches_follow_the_mix(evidence):
    """After each batch, every source is within one group of its share. After the end, any source will do."""
    origins, by_number = evidence.origins(), defaultdict(list)
    for share in evidence.shares("paced"):
        by_number[share["number"]].append(share)
    served = Counter()
    for number, shares in sorted(by_number.items()):
        if any(share["at"] > evidence.ended for share in shares):
            return
        served.update(origins[group[0]]["source"] for share in shares for group in share["groups"])
        if any(abs(served[name] - served.total() * MIX[name] / sum(MIX.values())) >= 1 for name in MIX):
            yield f"up to batch {number} the trainer had {dict(served)}"
            return


def only_replaced_launches_are_fenced(evidence):
    batches = [batch for batch in evidence.of("batch") if batch["client"] == "trainer"]
    running_since = {batch["life"]: batch["at"] for batch in sorted(batches, key=lambda one: -one["at"])}
    for batch in batches:
        if any(life > batch["life"] and since < batch["began"] for life, since in running_since.items()):
            yield f"launch {batch['life']} read batch {batch['number']} after it was replaced"
    zombies = sum(outage.faults.count(ZOMBIE) for outage in evidence.outages)
    if len(fenced := evidence.of("fenced")) != zombies:
        yield f"{len(fenced)} launches were fenced, but {zombies} were replaced alive"


def the_counts_add_up(evidence):
    """The run ends by reading everything, so every item must be consumed, and counted as such."""
    for buffer, items in evidence.store.items():
        total, left = len(items), evidence.left_over(buffer)
        expected = dict.fromkeys((*STATES, "set_aside", "publish_backlog", "open_slots"), 0)
        expected |= {"written": total, "consumed": total - len(left), "served": total - len(left)}
        expected |= Counter(item.state for item in items if item.uid in left)
        for name, count in expected.items():
            if evidence.stats[buffer][name] != count:
                yield f"{buffer} counts {evidence.stats[buffer][name]} as {name}, not {count}"
        if [item.position for item in items] != list(range(1, total + 1)):
            yield f"{buffer} has a gap in its positions"
        yield from (f"{i.uid} is not consumed" for i in items if i.state != "consumed" and i.uid not in left)


def no_orphan_remains(evidence):
    for buffer, size in evidence.surplus.items():
        if size:
            yield f"the payload store has {size:+} bytes for {buffer}, beyond what its items need"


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


def recoveries(evidence, *, paced):
    """For each outage, the client that took longest to resume, and its delay. Of one kind of buffer."""
    clients = {event["client"] for event in evidence.events if (event["buffer"] == "paced") == paced}
    for outage in evidence.outages if clients else ():
        yield outage, *max(delays(evidence.events, outage.ended, clients).items(), key=lambda pair: pair[1])


def work_resumes_in_time(evidence):
    for paced in (False, True):
        for outage, client, delay in recoveries(evidence, paced=paced):
            if delay > evidence.resume_seconds + paced * 2 * SHORT_LEASE:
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
    the_first_late_value_wins,
    no_group_is_trained_on_too_late,
    batches_follow_the_mix,
    only_replaced_launches_are_fenced,
    the_counts_add_up,
    no_orphan_remains,
    work_resumes_in_time,
    nothing_fails,
)


def check(evidence):
    """The violations, by the name of the property. Empty if all hold."""
    return {holds.__name__: found for holds in PROPERTIES if (found := list(dict.fromkeys(holds(evidence))))}
