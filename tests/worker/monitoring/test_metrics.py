"""/metrics with several workers, and the dashboard, alert rules and docs that name its metrics."""

import contextlib
import re

import pytest
import yaml

from rollq import Pace, ReaderConfig, UnknownBuffer
from rollq.worker.monitoring.metrics import Metrics
from tests.deploy.support import DEPLOY, WatchedWorker, dashboard_queries, start_all, values
from tests.experiments.support import Lab
from tests.support.processes import ROOT, Nats
from tests.support.service import Service, eventually, experience, unique

# Prometheus adds these when it scrapes.
TARGET_LABELS = {"instance", "namespace"}


def scrape_all(workers):
    return [sample for worker in workers for sample in worker.scrape()]


def check_that_everything_named_exists(samples):
    labels = {}
    for sample in samples:
        for label, value in [*sample.labels.items(), *((label, "") for label in TARGET_LABELS)]:
            labels.setdefault(sample.name, {}).setdefault(label, set()).add(value)
    groups = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    for query in [rule["expr"] for rule in rules] + dashboard_queries():
        selectors = re.findall(r"\b((?:rollq|process)_\w+)(?:\{(.*?)\})?", query)
        assert selectors, query
        for name, matchers in selectors:
            assert name in labels, f"no such metric in {query}"
            assert set(re.findall(r'(\w+)[=!]~?"', matchers)) <= labels[name].keys(), query
            for label, value in re.findall(r'(state|dependency)="(\w+)"', matchers):
                assert value in labels[name][label], query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
        assert set(grouped) <= {label for name, _ in selectors for label in labels[name]}, query

    page = (ROOT / "docs/monitoring.md").read_text()
    exported = {re.sub(r"_(bucket|count|sum)$", "", name) for name in labels if name.startswith("rollq_")}
    documented = set(re.findall(r"`(rollq_\w+)`", page))
    assert documented == {name for name in exported if not name.endswith("_created")}
    assert set(re.findall(r"`(Rollq\w+)`", page)) == {rule["alert"] for rule in rules}


def scrape_a_run_with_every_feature(rq, workers):
    odd = 'co"de\\'
    name = rq.buffer(mix={"math": 3, odd: 1}, pace=Pace(groups_per_version=2, max_staleness=1))
    for reader in ("judge", ReaderConfig("sampler", retains=False)):
        rq.consumer(name, reader=reader, name="joined").state_dict()
    math = rq.producer(name, source="math")
    math.write([experience(4, task=task) for task in "abc"])
    rq.producer(name, source=odd).write([experience(4, task="d")])
    rq.consumer(name, reader="judge").read(1).ack()
    rq.consumer(name).read(groups=2, model_version=4).ack()
    rq.admin.discard(name, positions=[3])
    rq.admin.update_buffer(name, retention_bytes=0)
    eventually(lambda: rq.admin.stats(name).deleted)
    experiment, _ = Lab(rq).started()
    experiment.deal().fail("no")
    with math.reserve(model_version=5):
        samples = scrape_all(workers)
    for metric, count in (("failed_attempts", 1), ("waiting_episodes", 2), ("outage", 0)):
        assert values(samples, f"rollq_experiment_{metric}", buffer=experiment.name) == [count]

    def figure(metric, **labels):
        return sum(values(samples, f"rollq_{metric}", buffer=name, **labels) or [None])

    assert figure("served_items_total") == 2, "the judge's reads must not hide a starved trainer"
    assert [figure(one) for one in ("open_slots", "wasted_items", "trainer_model_version")] == [1, 1, 4]
    assert figure("dropped_items", reason="discarded") == 1
    assert figure("oldest_slot_seconds") > 0
    assert [figure("source_target_ratio", source=source) for source in ("math", odd)] == [0.75, 0.25]
    assert figure("source_share_ratio") == 1
    assert [figure("reader_holds_retention", reader=reader) for reader in ("judge", "sampler")] == [1, 0]
    assert [figure("reader_missed_items", reader=reader) for reader in ("judge", "sampler")] == [0, 1]
    assert figure("reader_lag_items", reader="judge") == 2
    return samples


def test_two_workers_count_everything_once(nats, postgres):
    db = postgres.create_database()
    with contextlib.ExitStack() as stack:
        prefix = unique("t")
        workers = start_all(stack, [WatchedWorker(nats.url, db, prefix=prefix) for _ in range(2)])
        rq = stack.enter_context(Service(url=nats.url, prefix=prefix))
        name = rq.buffer(capacity=1000)
        producer = rq.producer(name)
        # Each request goes to a worker at random, so both get some. The repeats must not be counted.
        for version in [*range(30)] * 2:
            producer.write([experience(version)], write_id=str(version))
        producer.publish([experience(29)])
        eventually(lambda: rq.admin.stats(name).written == 31)
        eventually(lambda: rq.admin.stats(name).publish_backlog == 0)
        consumer = rq.consumer(name)
        consumer.read(4, min_model_version=26)
        for _ in range(3):
            with pytest.raises(UnknownBuffer):
                rq.admin.stats(unique())

        # A second round, in which the duty must stay where it is.
        for _ in range(2):
            samples = scrape_all(workers)
            written = values(samples, "rollq_written_items_total", buffer=name)
            assert (len(written), sum(written)) == (2, 31)
            states = {
                one.labels["state"]: one.value for one in samples if one.name == "rollq_items" and one.value
            }
            assert states == rq.counts(name) == {"stale": 26, "in_flight": 4, "ready": 1}
            assert sum(values(samples, "rollq_items")) == 31
        stats = rq.admin.stats(name)
        assert sum(values(samples, "rollq_written_bytes_total")) == stats.bytes_written
        assert sum(values(samples, "rollq_sent_bytes_total")) == sum(
            item.stored for item in rq.admin.list_items(name, state="in_flight")
        )
        assert sum(values(samples, "rollq_served_items_total")) == 4
        assert sum(values(samples, "rollq_staleness_versions_sum")) == 3 + 2 + 1 + 0
        assert sum(values(samples, "rollq_request_seconds_count", verb="write")) >= 60
        assert sum(values(samples, "rollq_errors_total", verb="stats", code="unknown_buffer")) >= 3
        assert values(samples, "rollq_stored_bytes") == [stats.bytes]
        assert values(samples, "rollq_floor_model_version") == [26]
        assert values(samples, "rollq_publish_backlog_messages") == [0]
        assert {one.labels["buffer"] for one in samples if "buffer" in one.labels} == {name}
        assert not [one for one in samples if {"reader", "source"} & one.labels.keys()]
        check_that_everything_named_exists(samples + scrape_a_run_with_every_feature(rq, workers))

        reporter, other = workers
        assert reporter.stop() == 0
        assert sum(values(other.scrape(), "rollq_items", buffer=name)) == 31
        consumer.close()
        rq.delete_buffers()
        eventually(lambda: not [one for one in other.scrape() if "buffer" in one.labels])


def test_a_worker_that_loses_nats_hands_over_the_gauges(tmp_path, nats, postgres):
    db, settings = postgres.create_database(), {"prefix": unique("t"), "buffers": '[{"name": "train"}]'}
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(Nats(tmp_path))
        first, second = start_all(stack, [WatchedWorker(one.url, db, **settings) for one in (own, nats)])
        assert values(first.scrape(), "rollq_items")
        assert not values(second.scrape(), "rollq_items")
        own.kill()
        eventually(lambda: values(first.scrape(), "rollq_dependency_up", dependency="nats") == [0])
        assert values(second.scrape(), "rollq_items")


def test_a_buffer_that_came_and_went_unseen_leaves_no_series():
    metrics = Metrics()
    metrics.count_served("brief", [0])
    metrics.follow([])
    # It may be newer than that list.
    assert b'rollq_served_items_total{buffer="brief"} 1.0' in metrics.render([])
    metrics.follow([])
    assert b"brief" not in metrics.render([])
