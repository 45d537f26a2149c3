"""Features that came after the release, where they meet a released worker or a released client."""

import pytest

import rollq
from tests.support.service import Service, experience, unique


@pytest.fixture(scope="module")
def _released_service(release, nats, tmp_path_factory):
    options = {"url": nats.url, "prefix": unique("t")}
    with release.worker(db=f"sqlite:///{tmp_path_factory.mktemp('released')}/rollq.db", **options):
        yield options


@pytest.fixture
def outdated(_released_service):
    """Today's clients of a released worker."""
    with Service(**_released_service) as service:
        yield service


def later_configs():
    return {
        "requires": {"requires": ["reward", "ref_logprobs"]},
        "max_held": {"group_size": 2, "max_held": 10},
        "pace": {"pace": rollq.Pace(groups_per_version=2, max_staleness=1)},
        "mix": {"mix": {"math": 2, "code": 1}, "when_short": "borrow"},
        "weighted": {"order": "priority", "weighted": True},
    }


LATER_CONFIGS = ["requires", "max_held", "pace", "mix", "weighted"]
LATER_CALLS = {
    "launch": lambda rq, name: rq.consumer(name, name="trainer", launch=rollq.new_launch()).read(1),
    "reader": lambda rq, name: rq.consumer(name, reader="judge").read(1),
    "batch_tokens": lambda rq, name: rq.consumer(name, batch_tokens=8).read(),
    "seek": lambda rq, name: rq.consumer(name, name="trainer").seek(1),
    "replay": lambda rq, name: list(rollq.replay(name, consumer="trainer", **rq.options)),
    "source": lambda rq, name: rq.producer(name, source="math").write([experience()]),
    "published source": lambda rq, name: rq.producer(name, source="math").publish([experience()]),
    "reserve": lambda rq, name: rq.producer(name).reserve(model_version=0).__enter__(),
    "a reader's stats": lambda rq, name: rq.admin.stats(name, reader="judge"),
    "drop_reader": lambda rq, name: rq.admin.drop_reader(name, "judge"),
    "reset with a filter": lambda rq, name: rq.admin.reset(name, position_min=3),
    "a filter by source": lambda rq, name: rq.admin.discard(name, source="math", position_min=1),
}


def asks_for_an_upgrade():
    return pytest.raises((rollq.InvalidInput, rollq.Unavailable), match=r"(?i)upgrade")


@pytest.mark.parametrize("feature", LATER_CALLS)
def test_a_call_that_the_worker_would_misread_is_refused(outdated, feature):
    buffer = outdated.filled(3)
    with outdated.consumer(buffer, name="trainer") as trainer:
        trainer.read(1)
    with asks_for_an_upgrade():
        LATER_CALLS[feature](outdated, buffer)
    assert outdated.counts(buffer) == {"consumed": 1, "ready": 2}
    assert outdated.admin.stats(buffer).publish_backlog == 0


@pytest.mark.parametrize(
    "change", [lambda batch: batch.set(score=[1.0]), lambda batch: batch.drop(batch[:])], ids=["set", "drop"]
)
def test_a_batch_cannot_be_changed(outdated, change):
    buffer = outdated.filled(1)
    batch = outdated.consumer(buffer).read(1)
    with asks_for_an_upgrade():
        change(batch)
    batch.ack()
    assert outdated.counts(buffer) == {"consumed": 1}


@pytest.mark.parametrize("feature", LATER_CONFIGS)
def test_a_config_that_the_worker_cannot_keep_is_refused(outdated, feature):
    config = rollq.BufferConfig(name=unique(), **later_configs()[feature])
    with asks_for_an_upgrade():
        outdated.admin.create_buffer(config)
    with asks_for_an_upgrade():
        outdated.producer(config).write([experience(task="sum")])
    assert config.name not in [one.name for one in outdated.admin.list_buffers()]


def test_the_released_client_lists_and_describes_later_buffers(release, rq_sqlite):
    names = {rq_sqlite.buffer(**config) for config in later_configs().values()}
    assert names <= set(release.call("tour:look_around", **rq_sqlite.options))
