"""The store against a small model that was written from the manual, not from the store."""

from collections import Counter
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rollq.core.filters import STATES
from rollq.worker import messages
from rollq.worker.store.managing import amendments, reports
from rollq.worker.store.model.working_set import ITEMS
from rollq.worker.store.reading import consumers, reads

LOWEST = -(2**63)


@dataclass
class ModelItem:
    position: int
    version: int
    score: float
    uses: int = 0
    attempts: int = 0
    dropped: bool = False
    deleted_as: str | None = None


@dataclass
class ModelConsumer:
    id: str
    next: int = 1
    floor: int | None = None
    has_read: bool = False
    open: dict = field(default_factory=dict)


class Buffer(RuleBasedStateMachine):
    def __init__(self, direct):
        super().__init__()
        self.direct, self.items, self.receipts, self.floor = direct, [], {}, LOWEST

    @initialize(
        order=st.sampled_from(["fifo", "newest", "shuffle", "priority"]),
        max_uses=st.sampled_from([1, 2, None]),
        max_attempts=st.sampled_from([None, 2]),
    )
    def declare(self, **config):
        self.config, self.name = config, self.direct.buffer(retention_seconds=0, **config)
        self.consumers = [ModelConsumer(self.direct.join(self.name)) for _ in range(2)]
        self.write(versions=[0, 2, 1, 3], write_id="first")

    def state(self, item):
        if item.deleted_as:
            return item.deleted_as
        if any(item in batch for consumer in self.consumers for batch in consumer.open.values()):
            return "in_flight"
        if item.dropped:
            return "dropped"
        if item.uses == self.config["max_uses"]:
            return "consumed"
        return "stale" if item.version < self.floor else "ready"

    def rank(self, item):
        order = self.config["order"]
        if order == "priority":
            return 2 * item.uses - item.score
        return item.uses, {"fifo": item.position, "newest": -item.position, "shuffle": 0}[order]

    def review_floor(self):
        floors = [LOWEST if one.floor is None else one.floor for one in self.consumers if one.has_read]
        self.floor = min(floors, default=self.floor)

    def give_back(self, batch):
        for item in batch:
            item.uses -= 1
            item.attempts += 1
            item.dropped |= item.attempts == self.config["max_attempts"]

    @rule(
        versions=st.lists(st.integers(0, 4), min_size=1, max_size=5), write_id=st.sampled_from("abcdefghijkl")
    )
    def write(self, versions, write_id):
        first = len(self.items) + 1
        # No two priorities are ever equal, so the order alone decides.
        new = [ModelItem(n, version, version + 1 / (n + 1)) for n, version in enumerate(versions, first)]
        got = self.direct.write(
            self.name, [{"model_version": i.version, "priority": i.score} for i in new], write_id
        )
        if write_id in self.receipts:
            assert got == self.receipts[write_id] | {"duplicate": True}
        else:
            assert got == {"first": first, "count": len(new), "duplicate": False}
            self.receipts[write_id] = got
            self.items += new

    @rule(who=st.integers(0, 1), size=st.integers(1, 4), floor=st.none() | st.integers(0, 4))
    def read(self, who, size, floor):
        consumer = self.consumers[who]
        consumer.floor, consumer.has_read = consumer.floor if floor is None else floor, True
        self.review_floor()
        usable = [
            i for i in self.items if not (i.dropped or i.deleted_as or i.uses == self.config["max_uses"])
        ]
        eligible = sorted((item for item in usable if item.version >= (consumer.floor or 0)), key=self.rank)
        request = {"consumer": consumer.id, "number": consumer.next, "size": size, "floor": floor}
        outcome = self.direct.read(self.name, **request)
        if len(eligible) < size:
            assert (type(outcome), outcome.available) == (reads.Waiting, len(eligible))
            return
        batch = [self.items[line.position - 1] for line in outcome.share]
        assert len({item.position for item in batch}) == size
        assert all(item in eligible for item in batch)
        assert list(map(self.rank, batch)) == list(map(self.rank, eligible[:size]))
        assert self.direct.read(self.name, **request).share == outcome.share
        for item in batch:
            item.uses += 1
        consumer.open[consumer.next] = batch
        consumer.next += 1

    @precondition(lambda self: any(consumer.open for consumer in self.consumers))
    @rule(choice=st.data(), verdict=st.sampled_from(["ack", "nack"]))
    def settle(self, choice, verdict):
        who, number = choice.draw(
            st.sampled_from([(n, k) for n, one in enumerate(self.consumers) for k in one.open])
        )
        consumer = self.consumers[who]
        for _ in range(2):
            self.direct.settle(self.name, consumer=consumer.id, **{verdict: [number]})
        batch = consumer.open.pop(number)
        if verdict == "nack":
            self.give_back(batch)

    @rule(who=st.integers(0, 1))
    def die(self, who):
        dead = self.consumers[who]
        self.direct.database.clock.advance(61)
        assert self.direct.change(self.name, lambda ledger: consumers.expire(ledger, dead.id))
        for batch in dead.open.values():
            self.give_back(batch)
        self.consumers[who] = ModelConsumer(self.direct.join(self.name))
        self.review_floor()

    @rule(position=st.integers(1, 20))
    def discard(self, position):
        request = messages.Discard(request_id="r", filters={"positions": [position]})
        self.direct.change(self.name, lambda ledger: amendments.discard(ledger, request))
        for item in self.items[position - 1 : position]:
            item.dropped = True

    @rule()
    def apply_retention(self):
        self.direct.tidy(self.name)
        for item in self.items:
            if self.state(item) in ("consumed", "dropped", "stale"):
                item.deleted_as = self.state(item)

    @invariant()
    def every_item_is_in_the_state_that_the_model_says_and_the_counts_add_up(self):
        buffer, rows, stats = self.direct.run(
            self.direct.store.look(
                self.name, lambda ledger: (ledger.buffer, ledger.load(ITEMS), reports.stats(ledger))
            )
        )
        kept = [item for item in self.items if not item.deleted_as]
        assert {row.position: (row.state, row.uses) for row in rows} == {
            i.position: (self.state(i).replace("stale", "ready"), i.uses) for i in kept
        }
        assert +Counter({state: stats[state] for state in STATES}) == Counter(map(self.state, self.items))
        assert (buffer.written, buffer.bytes) == (len(self.items), len(kept))
        assert buffer.readable == sum(row.lane == 0 for row in rows)


def test_the_store_behaves_as_the_model_does(direct):
    run_state_machine_as_test(
        lambda: Buffer(direct), settings=settings(max_examples=30, stateful_step_count=30)
    )
