"""Requests share commits, and those that wait cost none. These are counts, which no timing decides."""

import asyncio
import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import AsyncConsumer, AsyncProducer, InvalidInput, Pace
from rollq.worker.api import dispatch
from rollq.worker.store.ledger import Awaited, Memo
from rollq.worker.store.line import Line
from tests.support.service import eventually, experience, group
from tests.support.wire import Wire


@pytest.fixture
def commits(monkeypatch):
    """By buffer."""
    counts, conclude = Counter(), Line._conclude

    def counting(line, *arguments, **options):
        counts[line._name] += 1
        conclude(line, *arguments, **options)

    monkeypatch.setattr(Line, "_conclude", counting)
    # On a slow machine these timers would add commits of their own.
    monkeypatch.setattr("rollq.worker.store.line._LOOK_AGAIN_AFTER", 600)
    monkeypatch.setattr("rollq.worker.api.consuming._SETTLE_WITHIN", 600)
    return counts


async def until_waiting(service, buffer, awaited, count):
    while service.worker.store.line(buffer).crowd(awaited) < count:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(("ranks", "most"), [(128, 16), (512, 32)])
def test_a_step_of_many_ranks_takes_few_commits(clocked, commits, ranks, most):
    buffer = clocked.filled(3 * ranks)
    with Wire(clocked) as wire, ThreadPoolExecutor(16) as pool:

        def join(rank):
            me = {"launch": "one", "dp_rank": rank, "dp_size": ranks}
            joined = wire(buffer, "join", name="t", lease=3600, **me)
            return me | {"consumer": joined["consumer"], "epoch": joined["epoch"]}

        def step(number, each):
            """One rank after another, or all at once."""
            before, read = commits[buffer], {"number": number, "size": ranks, "ack": [*range(1, number)]}
            shares = list(each(lambda me: wire(buffer, "read", **me, **read)["items"], speakers))
            first = (number - 1) * ranks + 1
            assert sorted(entry[0] for [entry] in shares) == list(range(first, first + ranks))
            return commits[buffer] - before

        speakers = list(pool.map(join, range(ranks)))
        assert max(step(1, map), step(2, map), step(3, pool.map)) <= most
        wire(buffer, "settle", **speakers[0])
    assert clocked.counts(buffer) == {"consumed": 2 * ranks, "in_flight": ranks}


def test_a_rank_sends_an_acknowledgement_until_it_is_on_disk(clocked, monkeypatch):
    monkeypatch.setattr(Line, "defer", lambda *_: None)
    buffer, options = clocked.filled(20), {"name": "t", "launch": "one", "batch_size": 10, "dp_size": 10}
    ranks = [clocked.consumer(buffer, dp_rank=rank, **options) for rank in range(10)]
    for rank in ranks * 2:
        rank.read()
    assert clocked.counts(buffer) == {"in_flight": 20}
    for rank in ranks:
        rank.state_dict()
    assert clocked.counts(buffer) == {"consumed": 10, "in_flight": 10}


async def test_a_write_wakes_only_the_judge_that_has_waited_longest(clocked, commits):
    buffer = clocked.buffer()
    async with contextlib.AsyncExitStack() as stack:
        reads = []
        for count in range(1, 101):
            judge = AsyncConsumer(buffer, reader="judge", groups=1, lease=3600, **clocked.options)
            reads.append(asyncio.create_task((await stack.enter_async_context(judge)).read()))
            await until_waiting(clocked, buffer, Awaited.ITEMS, count)
        before = commits[buffer]
        await asyncio.to_thread(clocked.producer(buffer).write, group("t"))
        done, waiting = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        assert commits[buffer] - before <= 5
        assert [len(read.result()) for read in done] == [2]
        # The first may just have been between two polls.
        assert done <= set(reads[:10])
        for read in waiting:
            read.cancel()


async def test_writers_that_wait_for_room_send_nothing_again_and_keep_their_order(clocked, monkeypatch):
    buffer, sent, write = clocked.filled(1, capacity=1), [], dispatch.VERBS["write"]
    monkeypatch.setitem(dispatch.VERBS, "write", lambda call: sent.append(call) or write(call))
    monkeypatch.setattr("rollq.transport.protocol.MAX_WAIT", 20)
    async with (
        AsyncProducer(buffer, **clocked.options) as producer,
        AsyncConsumer(buffer, **clocked.options) as trainer,
    ):
        writes = []
        for count in range(1, 31):
            writes.append(asyncio.create_task(producer.write([experience(count)])))
            await until_waiting(clocked, buffer, Awaited.ROOM, count)
        for version in range(31):
            assert (await trainer.read(1))[0].info["model_version"] == version
            assert clocked.admin.stats(buffer).ready <= 1
        assert [receipt.positions[0] for receipt in await asyncio.gather(*writes)] == list(range(2, 32))
    assert (len([call for call in sent if not call.repeated]), clocked.admin.stats(buffer).staged_bytes) == (
        30,
        0,
    )


def test_explorers_that_wait_cost_no_commit_and_a_step_serves_them_in_its_own(clocked, commits):
    buffer = clocked.buffer(pace=Pace(groups_per_version=2, max_staleness=0))
    producer, line = clocked.producer(buffer), lambda: clocked.worker.store.line(buffer)
    for task in "ab":
        producer.reserve(0).write(group(task))
    held = [producer.reserve(1, lease=3600) for _ in range(2)]
    with Wire(clocked) as wire, ThreadPoolExecutor(40) as pool:
        asked, before = [], commits[buffer]
        for count in range(1, 41):
            asked.append(
                pool.submit(wire, buffer, "reserve", slot=str(count), holder="e", version=1, wait=20)
            )
            eventually(lambda count=count: line().crowd(Awaited.ROOM) == count)
        assert commits[buffer] - before == 1
        held[0].close()
        assert (asked[0].result()["status"], line().crowd(Awaited.ROOM)) == ("slot", 39)
        assert commits[buffer] - before == 2
        clocked.admin.end(buffer)


async def test_a_read_gets_the_batch_that_its_cancelled_forerunner_recorded(clocked):
    buffer = clocked.buffer()
    async with (
        AsyncConsumer(buffer, batch_size=1, **clocked.options) as first,
        AsyncConsumer(buffer, batch_size=1, **clocked.options) as second,
    ):
        reads = []
        for count, consumer in enumerate((first, second), 1):
            reads.append(asyncio.create_task(consumer.read()))
            await until_waiting(clocked, buffer, Awaited.ITEMS, count)
        reads[0].cancel()
        again = asyncio.create_task(first.read())
        await until_waiting(clocked, buffer, Awaited.ITEMS, 3)
        await asyncio.to_thread(clocked.producer(buffer).write, [experience()])
        done, waiting = await asyncio.wait([again, reads[1]], return_when=asyncio.FIRST_COMPLETED)
        assert [read.result().positions for read in done] == [[1]]
        waiting.pop().cancel()


def test_an_operation_that_fails_half_way_spoils_no_other(direct):
    buffer = direct.buffer()

    def note(name, error=None):
        def operation(ledger):
            ledger.remember({Memo.CHANGE.of(name): 1})
            ledger.buffer.set_aside += 1
            if error:
                raise error

        return direct.store.change(buffer, operation)

    async def together():
        errors = {"refused": InvalidInput("no"), "bug": ZeroDivisionError()}
        names = "first", "a", "refused", "b", "bug", "c"
        return await asyncio.gather(*(note(name, errors.get(name)) for name in names), return_exceptions=True)

    outcomes = [type(one).__name__ for one in direct.run(together()) if one]
    assert outcomes == ["InvalidInput", "ZeroDivisionError"]
    assert (direct.rows()["results"], direct.change(buffer, lambda ledger: ledger.buffer.set_aside)) == (4, 4)


def test_a_queue_looks_for_itself_when_word_of_a_change_is_lost(clocked, monkeypatch):
    monkeypatch.setattr("rollq.worker.store.line._LOOK_AGAIN_AFTER", 0)
    buffer = clocked.buffer(pace=Pace(groups_per_version=1, max_staleness=0))
    slot = clocked.producer(buffer).reserve(0)
    with Wire(clocked) as wire, ThreadPoolExecutor(1) as pool:
        first = pool.submit(wire, buffer, "reserve", slot="a", holder="e", version=0, wait=20)
        eventually(lambda: clocked.worker.store.line(buffer).crowd(Awaited.ROOM))
        with monkeypatch.context() as deaf:
            deaf.setattr("rollq.worker.store.ledger.Ledger.wake", lambda *_: None)
            slot.close()
        wire(buffer, "reserve", slot="b", holder="e", version=0, wait=0.1)
        assert first.result()["status"] == "slot"
