"""Every released call, each made as the least role that the released roles.conf allows to make it."""

import asyncio
from pathlib import Path

import pytest

import rollq
from tests.upgrade.programs.samples import group, plain, rollout, rollouts, wait_until, with_every_field


class Tour:
    def __init__(self, logins, folder, prefix):
        self.logins = {role: login | {"timeout": 60} for role, login in logins.items()}
        self.folder = Path(folder)
        self.prefix = prefix
        self.admin = rollq.Admin(**self.logins["admin"])
        self.viewer = rollq.Admin(**self.logins["viewer"])

    def buffer(self, name, **config):
        return self.admin.create_buffer(rollq.BufferConfig(name=f"{self.prefix}-{name}", **config))

    def producer(self, buffer, **options):
        return rollq.Producer(buffer, **options, **self.logins["producer"])

    def consumer(self, buffer, **options):
        return rollq.Consumer(buffer, **options, **self.logins["consumer"])

    def writing(self):
        config = self.buffer("writing", max_experience_bytes=3_000_000)
        large = rollout(1, response_text="long " * 500_000)
        with self.producer(config, name="explorer", on_oversize="skip") as producer:
            assert producer.acquire() == 1
            receipt = producer.write([*with_every_field(), large], write_id="first")
            assert (receipt.positions, receipt.duplicate) == (range(1, 4), False)
            assert producer.write(rollouts([0]), write_id="first").duplicate
            assert producer.write([rollout(2, response_text="x" * 4_000_000), rollout(3)]).skipped == (0,)
            assert producer.publish([large]).count == 1
            assert producer.release() == 0
        with self.consumer(config, batch_size=5) as consumer:
            (batch,) = consumer
        for one in batch:
            assert one.info.pop("use_count") == 1
        assert plain(batch[:]) == plain([*with_every_field(), large, rollout(3), large])

    def waiting(self):
        name = self.buffer("waiting", capacity=1).name
        with self.producer(name) as producer, self.consumer(name) as consumer:
            producer.write(rollouts([0]))
            with pytest.raises(rollq.BufferFull):
                producer.write(rollouts([1]), timeout=0.3)
            with pytest.raises(rollq.ReadTimeout):
                consumer.read(2, timeout=0.1)
            assert consumer.read(1).positions == [1]

    def rewarding(self):
        name = self.buffer("rewarding", group_size=2, require_reward=True).name
        first, second = group("sum", range(2))
        with self.producer(name) as producer, self.consumer(name, groups=1) as consumer:
            producer.write([first, second])
            producer.set_rewards({first.eid.uid: 1.0, second.eid.rid: 2.0})
            batch = consumer.read()
        assert [[one.reward for one in members] for members in batch.groups] == [[1.0, 2.0]]
        assert rollq.collate(batch, pad_token_id=0).rewards.tolist() == [1.0, 2.0]

    def training(self):
        name = self.buffer("training", order="priority").name
        with self.producer(name) as producer:
            producer.write([rollout(number, version=number, priority=-number) for number in range(12)])
        with self.consumer(name, name="trainer", batch_size=2, auto_ack=False) as consumer:
            consumer.update_priorities({12: 5.0})
            first = consumer.read(min_model_version=1)
            assert first.positions == [12, 2]
            first.ack()
            state = consumer.state_dict()
            consumer.read().ack()
            consumer.read().nack()
        with self.consumer(name, name="trainer", batch_size=2, prefetch=1) as consumer:
            consumer.load_state_dict(state)
            assert [consumer.read().positions for _ in range(2)] == [[3, 4], [5, 6]]
            wait_until(lambda: self.viewer.stats(name).in_flight == 4)
            assert consumer.read().positions == [7, 8]
        # A resume with another size voids the batches since the checkpoint, acknowledged or not.
        with self.consumer(name, name="trainer", batch_size=3) as consumer:
            consumer.load_state_dict(state)
            seen = [position for _ in range(3) for position in consumer.read().positions]
        assert sorted(seen) == list(range(3, 12))

    def sharing(self):
        name, experts = self.buffer("sharing").name, self.buffer("experts").name
        for buffer in (name, experts):
            with self.producer(buffer) as producer:
                producer.write(rollouts(range(8), reward=1.0))
        shares = []
        for rank in range(2):
            with self.consumer(name, name="ranks", batch_size=4, dp_rank=rank, dp_size=2) as consumer:
                shares += consumer.read().positions
        assert sorted(shares) == [1, 2, 3, 4]
        with self.consumer(name, batch_size=2) as consumer, self.consumer(experts) as expert:
            assert len(rollq.SampleStrategy(consumer, max_staleness=1).sample(1)[0]) == 2
            mixed = rollq.create_strategy("mix", consumer, expert_consumer=expert).sample(1)[0]
        assert [one.info["is_expert"] for one in mixed] == [False, True]
        dataset = rollq.ConsumerDataset(experts, batch_size=3, max_batches=2, **self.logins["consumer"])
        assert [len(batch) for batch in dataset] == [3, 3]

    def processing(self):
        name, raw = self.buffer("processed").name, self.buffer("raw").name
        options = {"operators": ["invalid_reward_filter"], "advantage_fn": "grpo", "save_input": raw}
        with rollq.Pipeline(name, **options, **self.logins["producer"]) as pipeline:
            pipeline.process(
                group("sum", [0], reward=1.0) + group("sum", [1], reward=0.0) + group("sum", [2])
            )
        assert (self.viewer.count(name), self.viewer.count(raw)) == (2, 3)
        assert self.viewer.stats(name).ended

    def moving_files(self):
        name, file = f"{self.prefix}-files", self.folder / f"{self.prefix}.jsonl"
        rows = [{"question": number} for number in range(3)]
        options = {"kind": "task", "name": "rows", "progress": False, **self.logins["admin"]}
        assert rollq.load(name, rows[:2], **options).stored == 2
        assert rollq.load(name, rows, **options).already_stored == 2
        assert rollq.export(name, file, position_min=2, progress=False, **self.logins["viewer"]) == 2
        with self.consumer(name, batch_size=2) as consumer:
            assert [task.raw_task for batch in consumer for task in batch] == rows

    def administering(self):
        admin, viewer, name = self.admin, self.viewer, self.buffer("administered").name
        assert admin.update_buffer(name, capacity=50).capacity == 50
        assert viewer.stats(name).config in viewer.list_buffers()
        with self.producer(name) as producer:
            producer.write([rollout(number, task="sum", run=number, reward=number) for number in range(4)])
        with self.consumer(name, name="trainer") as consumer:
            consumer.read(2)
        assert viewer.count(name, state="consumed", task_id="sum", group=1) == 2
        assert [one.reward for one in viewer.query(name, offset=1, limit=2, reward_min=1)] == [2, 3]
        listed = viewer.list_items(name, limit=1, newest_first=True, model_version_max=0)
        assert viewer.documents(name, listed)[4]["tokens"].tolist() == rollout(3).tokens.tolist()
        assert viewer.list_set_aside(name) == []
        assert (admin.discard(name, reward_max=0), admin.reset(name)) == (1, 1)
        admin.drop_consumer(name, "trainer")
        admin.end(name)
        stats = viewer.stats(name)
        assert (stats.ready, stats.dropped, stats.ended, stats.consumer_stats) == (3, 1, True, [])
        with pytest.raises(rollq.ConfigConflict):
            self.buffer("administered", order="newest")
        admin.delete_buffer(name)
        with pytest.raises(rollq.UnknownBuffer):
            viewer.stats(name)

    async def awaiting(self, name):
        async with rollq.AsyncProducer(name, **self.logins["producer"]) as producer:
            await producer.write(rollouts([0], reward=1.0))
        async with rollq.AsyncPipeline(name, **self.logins["producer"]) as pipeline:
            await pipeline.process(rollouts([1], reward=1.0))
        async with rollq.AsyncConsumer(name, batch_size=1, **self.logins["consumer"]) as consumer:
            assert [batch.positions async for batch in consumer] == [[1], [2]]
        async with rollq.AsyncAdmin(**self.logins["viewer"]) as viewer:
            assert (await viewer.stats(name)).consumed == 2


def everything(logins, folder, prefix):
    tour = Tour(logins, folder, prefix)
    with tour.admin, tour.viewer:
        tour.writing()
        tour.waiting()
        tour.rewarding()
        tour.training()
        tour.sharing()
        tour.processing()
        tour.moving_files()
        tour.administering()
        asyncio.run(tour.awaiting(tour.buffer("async").name))


def look_around(**connection):
    """Look at every buffer as `rollq status` and the viewer do, and return their names."""
    with rollq.Admin(timeout=60, **connection) as admin:
        configs = admin.list_buffers()
        for config in configs:
            assert admin.stats(config.name).config == config
            assert len(admin.query(config.name, limit=None)) == admin.count(config.name)
    return [config.name for config in configs]
