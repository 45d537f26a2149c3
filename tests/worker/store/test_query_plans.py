"""Cost must not grow with history. Work is counted by the database, so no timing is involved."""

import itertools

import pytest
from sqlalchemy import text

from rollq.core.filters import STATES
from rollq.worker import messages
from rollq.worker.store import readers
from rollq.worker.store.db.sqlite import SQLite
from rollq.worker.store.delivery import checkpoints, reads
from rollq.worker.store.fields import rewards
from rollq.worker.store.ingest import writes
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.managing import listing, matching, reports
from rollq.worker.store.payloads import pieces
from tests.support.service import unique

HISTORY = 3000
TUPLES_READ = text(
    "SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid)) "
    "FROM pg_class WHERE relname LIKE 'rollq%'"
)


def work_of(direct, operation):
    """SQLite's virtual machine steps, or the tuples that PostgreSQL read."""

    def measure(transaction):
        if not isinstance(direct.database, SQLite):
            before = transaction.scalar(TUPLES_READ)
            operation(transaction)
            return int(transaction.scalar(TUPLES_READ) - before)
        steps, driver = itertools.count(), transaction.driver
        driver.set_progress_handler(lambda: next(steps) < 0, 10)
        operation(transaction)
        driver.set_progress_handler(None, 0)
        return next(steps)

    return direct.transact(measure)


def finish(ledger):
    readers.follow(ledger)
    ledger.save()


def store(transaction, buffer, parts):
    ledger, screened = writes.open_with(transaction, buffer, parts, large=False)
    outcomes = writes.commit(ledger, screened)
    finish(ledger)
    return outcomes


def rollouts(count, version, **fields):
    tasks = [unique() for _ in range(count // 4)]
    return [
        {"model_version": version, "task": t, "run": run, "reward": 1.0, **fields}
        for t in tasks
        for run in range(4)
    ]


class Trainer:
    def __init__(self, direct, history, unit="items", size=6, **config):
        """A buffer with `history` items each that are consumed, stale, ready and, if it can, held."""
        self.direct, self.unit, self.size = direct, unit, size
        self.buffer = direct.buffer(retention_bytes=10**12, **config)
        self.consumer, self.number = direct.join(self.buffer, "t"), 1
        direct.write(self.buffer, rollouts(history, 5))
        direct.read(self.buffer, consumer=self.consumer, number=1, size=history, floor=5)
        direct.write(self.buffer, rollouts(history, 0) + rollouts(history + 400, 5))
        if config.get("require_reward"):
            direct.write(self.buffer, rollouts(history, 5, reward=None))

    def under_lock(self, operation):
        def work(transaction):
            ledger = Ledger.open(transaction, self.buffer)
            operation(ledger)
            finish(ledger)

        return work

    def read(self, ledger):
        self.number += 1
        fields = {"number": self.number, "ack": [self.number - 1], "unit": self.unit}
        request = messages.Read(consumer=self.consumer, size=self.size, floor=5 - self.number % 2, **fields)
        reads.arrive(ledger, request)
        served = reads.read(ledger, request, stream_empty=True)
        fetch = messages.Fetch(buffer_id=ledger.buffer.id, positions=[line.position for line in served.share])
        assert None not in pieces.fetch(ledger, fetch.byte_ranges)

    def write(self, transaction):
        [receipt] = store(transaction, self.buffer, self.direct.parts(rollouts(8, 5)))
        assert receipt["count"] == 8

    def costs(self):
        checkpoint = {"consumer": self.consumer, "keep": 1}
        operations = {
            "write": self.write,
            "read": self.under_lock(self.read),
            "stats": self.under_lock(reports.stats),
            "checkpoint": self.under_lock(
                lambda ledger: checkpoints.checkpoint(
                    ledger, messages.Checkpoint(number=self.number, **checkpoint)
                )
            ),
            "upkeep": self.under_lock(self.direct.chores),
            "page": self.under_lock(
                lambda ledger: listing.page(ledger, messages.Query(limit=5, newest_first=True), 10**6)
            ),
            "group": self.under_lock(
                lambda ledger: listing.page(ledger, messages.Query(filters={"group": 1}), 10**6)
            ),
        }
        if self.direct.change(self.buffer, lambda ledger: ledger.config.require_reward):
            operations["reward"] = self.under_lock(
                lambda ledger: rewards.give(ledger, {f"0/{unique()}/0/0/x": 1.0}, None, per_run=False)
            )
        # The first rounds pay once for what the set-up left, such as dead index entries.
        rounds = [{name: work_of(self.direct, work) for name, work in operations.items()} for _ in range(5)]
        return {name: max(costs[name] for costs in rounds[-2:]) for name in operations}


@pytest.mark.parametrize(
    "config",
    [
        {"order": "fifo", "group_size": 4, "require_reward": True, "unit": "groups"},
        {"order": "newest"},
        {"order": "shuffle", "unit": "groups"},
        {"order": "priority"},
        {"order": "priority", "weighted": True, "unit": "groups"},
    ],
    ids=lambda config: config["order"] + "-weighted" * ("weighted" in config),
)
def test_work_does_not_grow_with_history(direct, config):
    # Plans are made, and cached, while the tables are all but empty.
    young = Trainer(direct, 8, **config).costs()
    old = Trainer(direct, HISTORY, **config)
    for analyzed in (False, True):
        if analyzed:
            direct.transact(lambda transaction: transaction.connection.execute(text("ANALYZE")))
        for name, cost in old.costs().items():
            assert 0 < cost <= 1.3 * young[name] + 50, f"{name}, {analyzed=}"


def test_a_large_batch_does_not_walk_the_buffer(direct):
    def cost(history):
        trainer = Trainer(direct, history, order="fifo", size=64)
        return [work_of(direct, trainer.under_lock(trainer.read)) for _ in range(4)][-1]

    small = cost(8)
    assert cost(HISTORY) <= 1.3 * small + 50


@pytest.mark.parametrize("order", ["fifo", "priority"])
def test_eviction_does_not_walk_the_buffer(direct, order):
    def cost(capacity):
        buffer = direct.buffer(order=order, capacity=capacity, when_full="evict")
        direct.write(buffer, rollouts(capacity, 1))
        parts = (direct.parts(rollouts(8, 1)) for _ in range(3))
        return min(work_of(direct, lambda t, p=p: store(t, buffer, p)) for p in parts)

    small = cost(40)
    assert cost(HISTORY) <= 1.3 * small + 50


def test_one_step_of_a_search_does_not_walk_the_buffer(direct, monkeypatch):
    monkeypatch.setattr(matching, "WALKED", 100)
    searches = [
        *({"filters": {"state": state}} for state in STATES),
        {"filters": {"task_id": "rare"}},
        {"filters": {"source": "rare", "model_version_min": 5, "state": "ready"}},
        {"filters": {"positions": [150, 10**9]}},
        {"filters": {"group": 9}, "sort": "tokens"},
        {"batch": {"consumer": "t", "number": 2}},
        {"sort": "-reward"},
        {"sort": "model_version", "filters": {"state": "stale"}},
    ]

    def costs(trainer):
        def step(search):
            def look(transaction):
                ledger = Ledger.open(transaction, trainer.buffer, lock=False)
                listing.page(ledger, messages.Query(stepwise=True, newest_first=True, **search), 10**6)
                listing.count(ledger, messages.CountItems(stepwise=True, by_version=True, **search))

            return min(work_of(direct, look) for _ in range(2))

        return [step(search) for search in searches]

    def trainer(history):
        made = Trainer(direct, history, require_reward=True)
        direct.transact(made.under_lock(made.read))
        return made

    young, old = costs(trainer(200)), trainer(1500)
    for analyzed in (False, True):
        if analyzed:
            direct.transact(lambda transaction: transaction.connection.execute(text("ANALYZE")))
        for search, before, cost in zip(searches, young, costs(old), strict=True):
            assert 0 < cost <= 1.3 * before + 50, f"{search}, {analyzed=}"
