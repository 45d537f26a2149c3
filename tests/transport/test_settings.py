"""Buffer configs, connection settings and the settings file."""

import asyncio
import pickle

import pytest

import rollq
from rollq import BufferConfig, Consumer, InvalidInput, Producer, Unavailable
from rollq.cli.options import read_settings_file
from rollq.core.filters import ClientFilters, FilterOptions
from rollq.transport.flow_control import Window
from rollq.transport.settings import ConnectionOptions, ConnectionSettings, redact
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.db.urls import database_for


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({"name": name}, "must be 1 to 64") for name in ("", "a.b", "a b", "*", ">", "é", "a\n", "x" * 65)),
        ({"capacty": 3}, "did you mean 'capacity'"),
        ({"order": "lifo"}, "order: Input should be"),
        ({"capacity": 0}, "capacity"),
        ({"max_uses": None, "capacity": 5}, "max_uses=None .* when_full='evict'"),
        ({"kind": "task", "group_size": 2}, "apply to experiences"),
    ],
)
def test_an_impossible_config_is_refused(fields, message):
    with pytest.raises(InvalidInput, match=message):
        BufferConfig(**{"name": "b"} | fields)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp_size": 2}, "needs a name"),
        ({"name": "t", "dp_size": 2, "dp_rank": 2}, "must be below dp_size"),
        ({"name": "t", "dp_size": 4, "batch_size": 6}, "must divide by dp_size=4"),
        ({"batch_size": 2, "groups": 2}, "either batch_size or groups"),
        ({"timeout": -1}, "timeout"),
        ({"ur": "x"}, "did you mean 'url'"),
        ({"url": "http://user:secret@host"}, r"'http://\*\*\*@host' is not like"),
    ],
)
def test_impossible_options_are_refused_before_connecting(options, message):
    with pytest.raises(InvalidInput, match=message):
        Consumer("b", **options)


@pytest.mark.parametrize(
    "url",
    [
        "nats://secret@h:1",
        "nats://u:secret@h,tls://u:secret@g",
        "postgresql://u:se@c,r/et:secret@h/db",
        "postgres://h/db?sslmode=require&password=secret",
        "u:secret@h",
    ],
)
def test_passwords_are_redacted(url):
    assert "secret" not in redact(url)
    assert "h" in redact(url)


@pytest.mark.parametrize("url", ["mysql://u:secret@h/db", "sqlite://", "sqlite:///:memory:", "rollq.db"])
def test_a_database_that_cannot_serve_is_refused(url):
    with pytest.raises(InvalidInput) as refusal:
        database_for(url)
    assert "secret" not in str(refusal.value)


def test_variables_override_the_settings_file(tmp_path, monkeypatch):
    path = tmp_path / "rollq.toml"
    path.write_text('prefix = "file"\nhttp_port = 1\n[[buffers]]\nname = "b"\nmax_uses = "unlimited"\n')
    monkeypatch.setenv("ROLLQ_PREFIX", "variable")
    settings = WorkerSettings.load(**read_settings_file(path))
    assert (settings.prefix, settings.http_port) == ("variable", 1)
    assert settings.buffers == [BufferConfig(name="b", max_uses=None)]
    assert WorkerSettings.load(prefix="flag").prefix == "flag"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("htp_port = 1", "unknown key 'htp_port'; did you mean 'http_port'"),
        ('[[buffers]]\nname = "b"\nordr = "fifo"', "did you mean 'order'"),
        ("db = ", "cannot read .* Invalid value"),
    ],
)
def test_a_mistake_in_the_settings_file_is_named(tmp_path, text, message):
    (tmp_path / "rollq.toml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        WorkerSettings.load(**read_settings_file(tmp_path / "rollq.toml"))


def test_errors_cross_process_boundaries_whole():
    for error in (Unavailable("down", write_id="w"), rollq.ReadTimeout("slow", wanted=3)):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.details) == (type(error), str(error), error.details)


@pytest.mark.parametrize(
    ("keywords", "model"), [(ConnectionOptions, ConnectionSettings), (FilterOptions, ClientFilters)]
)
def test_the_keywords_that_type_checkers_see_are_the_models_fields(keywords, model):
    assert keywords.__annotations__.keys() == model.model_fields.keys()


def test_every_public_name_loads():
    assert all(getattr(rollq, name).__name__ == name for name in rollq.__all__)
    assert Producer.write.__doc__.startswith("Store experiences")


async def test_the_window_bounds_what_is_in_flight():
    window, in_flight, peaks = Window(), set(), []

    async def send(job):
        in_flight.add(job)
        peaks.append(len(in_flight))
        for _ in range(100):
            await asyncio.sleep(0)
        in_flight.remove(job)

    await asyncio.gather(window.each(send, range(50)), window.each(send, range(50, 100)))
    assert (len(peaks), max(peaks)) == (100, Window.LARGEST)

    peaks.clear()
    for _ in range(3):
        window.shrink()
    await window.each(send, range(3))
    assert peaks[:2] == [1, 1]
