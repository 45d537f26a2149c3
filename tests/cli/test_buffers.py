import pytest
import typer

from rollq import BufferConfig, ConfigConflict, InvalidInput, UnknownBuffer
from tests.cli.invoke import as_json, invoke, rows
from tests.support.service import experience, unique


@pytest.fixture
def rq(rq_sqlite):
    return rq_sqlite


@pytest.fixture
def used(rq):
    """Four items with the rewards 0 to 3, of which the consumer `trainer` has consumed two."""
    name = rq.buffer()
    rq.producer(name).write([experience(reward=reward) for reward in range(4)])
    rq.consumer(name, name="trainer", batch_size=2).read().ack()
    return name


def test_create_show_update_and_list(rq):
    name = unique()
    flags = "--order priority --max-uses none --capacity 10 --when-full evict --retention-bytes 2GiB"
    wanted = BufferConfig(
        name=name,
        order="priority",
        max_uses=None,
        capacity=10,
        when_full="evict",
        retention_bytes=2 << 30,
        require_reward=True,
    )
    assert (
        BufferConfig(**as_json(rq, "buffers", "create", name, *flags.split(), "--require-reward")) == wanted
    )
    assert ["max_uses", "none"] in rows(invoke(rq, "buffers", "show", name).stdout)
    assert [name, "experience", "priority", "-", "10", "evict", "-"] in rows(
        invoke(rq, "buffers", "list").stdout
    )

    invoke(rq, "buffers", "update", name, "--capacity", "none", "--hold-timeout", "2.5")
    changed = wanted.model_dump(mode="json") | {"capacity": None, "hold_timeout": 2.5}
    assert as_json(rq, "buffers", "show", name) == changed
    assert changed in as_json(rq, "buffers", "list")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ("create {} --order random", InvalidInput, "order.*'fifo'"),
        ("create {} --capacity many", InvalidInput, "capacity"),
        ("create {} --retention-bytes lots", InvalidInput, "such as 4096 or 50GiB"),
        ("create {} --retention-bytes -1", InvalidInput, "retention_bytes"),
        ("create {} --kind task", ConfigConflict, "kind"),
        ("create a.b", InvalidInput, "buffer name"),
        ("update {}", InvalidInput, "say what to change"),
        ("discard {} --yes", InvalidInput, "needs a filter"),
        ("discard {}", InvalidInput, "needs a filter"),
        ("delete {}-not", UnknownBuffer, "-not"),
    ],
)
def test_bad_input_names_its_cause(rq, arguments, error, message):
    with pytest.raises(error, match=message):
        invoke(rq, "buffers", *arguments.format(rq.buffer()).split())


@pytest.mark.parametrize("answer", ["n\n", ""], ids=["no", "end of input"])
def test_nothing_is_destroyed_without_consent(rq, used, answer):
    for command in ("delete", "end", "reset", "discard --reward-min 0", "drop-consumer trainer"):
        verb, *rest = command.split()
        assert used in invoke(rq, "buffers", verb, used, *rest, answer=answer, code=1).stderr
    stats = rq.admin.stats(used)
    assert (rq.counts(used), stats.ended) == ({"consumed": 2, "ready": 2}, False)
    assert [one.name for one in stats.consumer_stats] == ["trainer"]


@pytest.mark.parametrize(("flags", "answer"), [(["--yes"], None), ([], "y\n")], ids=["flag", "answer"])
def test_destructive_commands(rq, used, flags, answer):
    def run(verb, *rest):
        return invoke(rq, "buffers", verb, used, *rest, *flags, answer=answer).stdout

    assert "2 unread again" in run("reset")
    assert "Discarded 1 " in run("discard", "--reward-min", "2.5")
    assert rq.counts(used) == {"ready": 3, "dropped": 1}
    run("drop-consumer", "trainer")
    run("end")
    stats = rq.admin.stats(used)
    assert (stats.consumer_stats, stats.ended) == ([], True)
    run("delete")
    with pytest.raises(UnknownBuffer):
        rq.admin.stats(used)


def test_discard_spares_what_arrives_while_it_asks(rq, used, monkeypatch):
    monkeypatch.setattr(typer, "confirm", lambda *_, **__: rq.producer(used).write([experience(reward=9)]))
    assert as_json(rq, "buffers", "discard", used, "--reward-min", "2") == {"name": used, "count": 2}
    assert rq.admin.list_items(used, positions=[5])[0].state == "ready"
