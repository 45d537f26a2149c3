import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import nats
import pytest

from rollq import InvalidInput, NotAuthorized, Pace, Unavailable, UnknownBuffer
from rollq.cli.tables import compact
from rollq.transport import protocol
from tests.cli.invoke import as_json, invoke, rows, unwrapped
from tests.support.processes import Nats, Process, Worker, rollq_command
from tests.support.service import Service, eventually, experience, unique
from tests.ui.support import strict_json


@pytest.fixture
def rq(rq_sqlite):
    return rq_sqlite


def test_counts_consumers_and_a_full_buffer(rq):
    name = rq.buffer(capacity=2)
    producer = rq.producer(name, name="[bold]explorer\x1b[2J")
    producer.acquire()
    producer.write([experience(3) for _ in range(5)])
    rq.consumer(name, name="trainer", batch_size=2).read()

    counts = [name, "5", "3", "2", "0", "0", "0", "0", "0"]
    assert counts in rows(invoke(rq, "status").stdout)
    detail = invoke(rq, "status", name).stdout
    assert counts in rows(detail)
    assert "full: 3 ready of a capacity of 2" in detail
    assert "No read is waiting." in detail
    assert "[bold]explorer\\x1b[2J" in detail
    assert rows(detail)[-1][:2] == ["trainer", "active"]

    report = as_json(rq, "status", name)
    assert (report["ready"], report["in_flight"], report["config"]["capacity"]) == (3, 2, 2)
    assert name in [one["name"] for one in as_json(rq, "status")]
    with pytest.raises(UnknownBuffer):
        invoke(rq, "status", unique())


def test_says_why_a_read_waits(rq):
    name = rq.buffer()
    producer, consumer = rq.producer(name), rq.consumer(name, name="trainer", batch_size=2)
    producer.write([experience(1), experience(1), experience(1), experience(7)])
    with ThreadPoolExecutor() as pool:
        read = pool.submit(consumer.read, min_model_version=7)
        eventually(lambda: rq.admin.stats(name).waiting_reads)
        output = unwrapped(invoke(rq, "status", name).stdout)
        producer.write([experience(7)])
        read.result()
    assert "trainer waits: wanted 2, 1 ready, 3 below model version 7" in output
    assert "No read is waiting" not in output


def test_readers_that_wait_for_one_reason_share_a_line(rq):
    name = rq.buffer(kind="task")
    consumers = [rq.consumer(name, name=f"explorer-{n}", batch_size=1, wait=True) for n in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for consumer in consumers:
            pool.submit(consumer.read)
        eventually(lambda: rq.admin.stats(name).waiting_reads == 3)
        output = invoke(rq, "status", name).stdout
        rq.producer(name).write([{}] * 3)
    assert "explorer-0 and 2 more wait: wanted 1" in output


def test_a_plain_buffer_shows_nothing_of_the_features_that_it_does_not_use(rq):
    output = invoke(rq, "status", rq.filled(1)).stdout
    assert not [word for word in ("source", "slot", "reader", "wasted", "staged", "pace") if word in output]


def test_sources_slots_and_waste(rq):
    name = rq.buffer(mix={"math": 3, "[b]code": 1}, pace=Pace(groups_per_version=4, max_staleness=1))
    math, code = (rq.producer(name, source=source) for source in ("math", "[b]code"))
    math.write([experience(task=task) for task in "abcd"])
    code.write([experience(task="e")])
    rq.consumer(name).read(groups=4, model_version=0)
    rq.admin.discard(name, state="ready")
    with code.reserve(model_version=0):
        output = invoke(rq, "status", name).stdout
    for row in (
        ["math", "0", "3", "75.0%", "75.0%"],
        ["[b]code", "0", "1", "25.0%", "25.0%"],
        ["wasted", "1", "(20.0%),", "never", "used"],
        ["trainer's", "version", "0"],
        ["open", "slots", "1"],
    ):
        assert row in rows(output)
    assert ["0", "[b]code", "1"] in [row[:3] for row in rows(output)]
    assert as_json(rq, "status", name)["wasted_share"] == 0.2


def test_names_a_reader_that_holds_retention_back_or_waits(rq):
    name = rq.filled(3)
    with rq.consumer(name, reader="judge") as judge:
        judge.read(1)
    rq.consumer(name).read(3).ack()
    rq.admin.update_buffer(name, retention_bytes=0)
    eventually(lambda: rq.admin.stats(name).deleted == 1)
    output = invoke(rq, "status", name).stdout
    assert ["judge", "away", "0", "2", "1", "0"] in rows(output)
    note = "reader judge holds retention back, 2 items behind; start it, or run `rollq buffers drop-reader`"
    assert note in unwrapped(output)
    own = as_json(rq, "status", name, "--reader", "judge")
    assert (own["reader"], own["ready"], own["consumed"]) == ("judge", 2, 1)
    with pytest.raises(InvalidInput, match="belongs to one buffer"):
        invoke(rq, "status", "--reader", "judge")

    judge = rq.consumer(name, reader="judge")
    judge.read(2).ack()
    with ThreadPoolExecutor() as pool:
        read = pool.submit(judge.read, 1)
        eventually(lambda: rq.admin.stats(name).readers[0].waiting_for)
        output = unwrapped(invoke(rq, "status", name).stdout)
        rq.producer(name).write([experience()])
        read.result()
    assert "reader judge waits: wanted 1, 0 ready" in output
    assert "No read is waiting" not in output
    assert "retention" not in output


def test_says_when_held_items_keep_writes_waiting(rq):
    name = rq.buffer(requires=["score"], max_held=1)
    rq.producer(name).write([experience(task="a")])
    assert "1 items are held for score, and max_held is 1" in unwrapped(invoke(rq, "status", name).stdout)


def test_shows_what_the_credentials_allow(tmp_path):
    config = """authorization { users = [
        { user: owner, password: a }
        { user: guest, password: b, permissions: { publish: ["rollq.v1.*.list", "rollq.v1.open.stats"] } }
    ] }"""
    with (
        Nats(tmp_path, config) as server,
        Worker(server.url, f"sqlite:///{tmp_path}/rollq.db", user="owner", password="a"),
        Service(url=server.url, user="owner", password="a") as owner,
        Service(url=server.url, user="guest", password="b") as guest,
    ):
        invoke(owner, "buffers", "create", "closed")
        with pytest.raises(NotAuthorized, match="closed"):
            invoke(guest, "status", "--watch")
        invoke(owner, "buffers", "create", "open")
        assert [one["name"] for one in as_json(guest, "status")] == ["open"]


def test_lists_messages_that_were_set_aside(rq):
    name = rq.buffer()

    async def publish():
        client = await nats.connect(rq.options["url"])
        await client.jetstream().publish(protocol.subject(rq.options["prefix"], name, "publish"), b"\xc1")
        await client.close()

    asyncio.run(publish())
    [message] = eventually(lambda: rq.admin.list_set_aside(name))
    assert as_json(rq, "status", name)["set_aside_messages"] == [vars(message)]
    output = unwrapped(invoke(rq, "status", name).stdout)
    assert "1 published message set aside" in output
    assert unwrapped(message.reason) in output


def test_watch_gives_rates_and_outlives_an_outage(nats, tmp_path):
    prefix = unique()
    worker = Worker(nats.url, f"sqlite:///{tmp_path}/rollq.db", prefix=prefix)
    command = rollq_command("status", "--watch", "--interval", "0.1", "--timeout", "0.2")
    with Service(url=nats.url, prefix=prefix) as rq:
        with pytest.raises(Unavailable, match="no rollq worker is running"):
            invoke(rq, "status", "--timeout", "0")
        terminal = rq.env | {
            "TTY_COMPATIBLE": "1",
            "TTY_INTERACTIVE": "1",
            "FORCE_COLOR": "1",
            "TERM": "xterm",
        }
        # A shell that runs the tests in the background makes them, and their children, ignore SIGINT.
        table = Process(
            command, env=terminal, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )
        with table, Process([*command, "--json"], env=rq.env) as lines:
            # It starts during one outage, and lives to see another.
            lines.wait_for('"code": "unavailable"')
            table.wait_for("Still trying")
            with worker:
                name = rq.buffer(kind="task")
                lines.wait_for('"written": 0')
                rq.producer(name).write([{}] * 77)
                look = strict_json(lines.wait_for(r'(?m)^\{.*"ready": 77.*\n')[0])
                assert look["buffers"][0]["rates"]["written"] > 0
                table.wait_for(rf"in/s(?s:.*){name}.* 77 ")
            table.wait_for(rf"Last seen(?s:.*){name}.*77")
            table.signal(signal.SIGINT)
            assert table.wait() == 0
            assert "Traceback" not in table.output + lines.output


def test_compact_figures_fit_five_columns():
    numbers = [None, 0, 0.04, 99.94, 99.96, 9999, 9999.6, 12_345, 999_499, 999_500, 12_345_678_901]
    texts = ["-", "0", "0.0", "99.9", "100", "9,999", "10k", "12.3k", "999k", "1M", "12.3G"]
    assert [compact(number).plain for number in numbers] == texts
