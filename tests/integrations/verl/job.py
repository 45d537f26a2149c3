"""Runs of verl's real training loop, on real Ray and TransferQueue.

Stand-ins take the place of what needs a GPU: the workers, the update and the inference. Time is a counter
that moves at each step and each time the sampler waits, so a run always goes the same way.
"""

import asyncio
import hashlib
import json
import random
import sys
import threading
from pathlib import Path
from unittest.mock import AsyncMock, MagicMock

import hydra
import torch
import transfer_queue as tq
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.experimental.agent_loop import AgentLoopOutput
from verl.trainer.ppo.utils import create_rl_sampler
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ, get_trainer_cls
from verl.trainer.ppo.v1.trainer_base import _count_tq_prompt_groups
from verl.trainer.ppo.v1.trainer_separate_async import HybridEngineMode
from verl.utils import tensordict_utils as tu
from verl.utils.dataset.rl_dataset import collate_fn

import rollq
from tests.integrations.jobs import start_ray

BATCH, RUNS = 3, 2


def prompt(index):
    return {
        "raw_prompt": [{"role": "user", "content": f"question {index}"}],
        "index": index,
        "data_source": "toy",
        "reward_model": {"ground_truth": str(index)},
        "dummy_tensor": torch.zeros(1, dtype=torch.uint8),
    }


class Inference:
    """An agent loop manager. The plan says which prompts, by the order they come in, meet which fate."""

    def __init__(self, plan):
        self.plan, self.now, self.due, self.generated = plan, 0, [], []
        # verl's own code turns an agent loop's output into rows.
        self.worker = object.__new__(AgentLoopWorkerTQ.__ray_actor_class__)
        self.worker._compute_score = self.worker._compute_teacher_logprobs = AsyncMock()
        self.worker._compute_multi_modal_inputs = lambda output, ids: {"pixel_values": ids[None, :2].float()}
        self.worker._compute_position_ids = lambda ids, *_: torch.arange(ids.shape[1])[None]

    def fate(self, name, row):
        return bool(every := self.plan.get(name)) and row["index"] % every == 1

    def generate_sequences(self, batch):
        validate = tu.get(batch, "validate", False)
        for index in range(len(batch)):
            row = {
                name: getattr(cell, "data", cell) for name, cell in batch[index].items() if name != "validate"
            }
            self.due.append((self.now + (7 if self.fate("slow", row) else 1), row, validate))

    def tick(self, *_):
        self.now += 1
        finished = [one for one in self.due if one[0] <= self.now]
        self.due = [one for one in self.due if one[0] > self.now]
        for _, row, validate in finished:
            failed = self.fate("fail", row)
            for session in range(1 if failed else 0 if self.fate("empty", row) else RUNS):
                output = self.output(row, session)
                work = self.worker._agent_loop_postprocess(output, validate, **row, session_id=session)
                asyncio.run_coroutine_threadsafe(work, tq.get_client()._loop).result()
            status = {"status": "failure" if failed else "finished"}
            tq.kv_put(key=row["uid"], partition_id="val" if validate else "train", tag=status)
            if not (validate or failed):
                self.generated.append(row["index"])

    def output(self, row, session):
        length = 2 + session
        return AgentLoopOutput(
            prompt_ids=[row["index"], 7],
            # Never the same twice, so that a test can tell a stored rollout from a new one.
            response_ids=[random.SystemRandom().randrange(10**6) for _ in range(length)],
            response_mask=[1] * (length - 1) + [0],
            response_logprobs=[-random.random() for _ in range(length)],
            reward_score=1.0 if self.fate("flat", row) else float(session),
            metrics={},
            extra_fields={"min_global_steps": 0, "max_global_steps": 0, "reward_extra_info": {"acc": 0.5}},
        )


def plain(value):
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), value.tolist()]
    raise TypeError(type(value))


class Stop(Exception):
    pass


class WithoutGpus:
    """Goes before the trainer of either asynchronous mode."""

    current_mode = HybridEngineMode.TRAINER

    def _setup(self):
        workers = MagicMock(**{"update_weights.return_value": {}})
        self.actor_rollout_wg = self.checkpoint_manager = self.standalone_checkpoint_manager = workers
        data = [prompt(index) for index in range(200)]
        sampler = create_rl_sampler(self.config.data, data)
        self.train_dataloader = StatefulDataLoader(data, sampler=sampler, collate_fn=collate_fn)
        self.train_dataloader_it = None
        self.steps_per_epoch, self.total_training_steps = 1000, self.config.trainer.total_training_steps
        self._init_dump_executor()
        self._load_checkpoint()
        self.steps, self.validations = {}, []

    def _step_once(self, metrics, timing_raw, sample_batch_size):
        # The separate mode asks these when it lends its training GPUs to generation.
        count = self.replay_buffer.get_sampleable_count(self.global_steps, "train")
        _, early = self.replay_buffer.wait_for_sampleable(self.global_steps, "train", 1)
        batch, late = self.replay_buffer.sample(self.global_steps, "train", sample_batch_size)
        sample = self.describe(batch) | {"count": count, "metrics": [early, late]}
        self.steps.setdefault(self.global_steps, []).append(sample)
        self.inference.tick()
        if self.global_steps == self.inference.plan.get("taken_over_in"):
            name = f"{self.config.trainer.project_name}/{self.config.trainer.experiment_name}"
            rollq.Consumer(self.inference.plan["buffer"], name=name, launch=rollq.new_launch()).seek(1)
        if self.global_steps == self.inference.plan.get("stop_in"):
            self.stop()
        return batch

    def describe(self, batch):
        table = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id)
        columns = {
            name: cells.unbind() if torch.is_tensor(cells) else cells.tolist()
            for name, cells in table.items()
        }
        rows = {
            key: {"tag": tag, **{name: cells[index] for name, cells in columns.items()}}
            for index, (key, tag) in enumerate(zip(batch.keys, batch.tags, strict=True))
        }
        digest = hashlib.sha256(json.dumps(rows, sort_keys=True, default=plain).encode()).hexdigest()
        return {"prompts": sorted(set(columns["index"])), "digest": digest}

    def _validate(self):
        uids = [f"validation-{self.global_steps}-{index}" for index in range(3)]
        batch = tu.get_tensordict(
            collate_fn([prompt(index) | {"uid": uid} for index, uid in enumerate(uids)])
        )
        tu.assign_non_tensor(batch, global_steps=self.global_steps, validate=True)
        tags = [{"is_prompt": True, "status": "pending", "global_steps": self.global_steps}] * len(uids)
        tq.kv_batch_put(keys=uids, partition_id="val", tags=tags)
        self.agent_loop_manager.generate_sequences(batch)
        sampled, _ = self.replay_buffer.sample(self.global_steps, "val", len(uids))
        self.validations.append(sorted(sampled.keys))
        tq.kv_clear(keys=sampled.keys, partition_id="val")
        return {"validated": len(sampled)}

    def _compute_metrics(self, *_, **__):
        pass


def configure(plan, folder):
    overrides = [
        "trainer.v1.trainer_mode=colocate_async",
        "trainer.total_training_steps=8",
        "trainer.val_before_train=false",
        "trainer.logger=[]",
        f"trainer.default_local_dir={folder}",
        f"data.train_batch_size={BATCH}",
        "++data.gen_batch_size=1",
        "algorithm.adv_estimator=grpo",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
        *plan.get("overrides", []),
    ]
    if buffer := plan.get("buffer"):
        overrides += [
            "trainer.v1.sampler.custom_sampler.path=pkg://rollq.integrations.verl",
            "trainer.v1.sampler.custom_sampler.name=RollqSampler",
            f"+trainer.v1.sampler.sampler_kwargs.buffer={buffer}",
        ]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", overrides)


def run(name, plan, folder, uids):
    """Print what a run trained on. `uids` has those of earlier runs, by name."""
    for partition, tags in tq.kv_list().items():
        if tags:
            tq.kv_clear(keys=list(tags), partition_id=partition)
    config = configure(plan, folder / name)
    trainer = type("Trainer", (WithoutGpus, get_trainer_cls(config.trainer.v1.trainer_mode)), {})(config)
    trainer.inference = inference = Inference(plan)
    trainer.replay_buffer._wait_for_next_poll = inference.tick
    fetch, drawn = trainer._fetch_one_gen_batch, uids.setdefault(name, [])

    def draw():
        batch = fetch()
        if not plan.get("buffer"):
            # verl's random uids would break its ties differently each time.
            like = plan.get("uids_of")
            uid = uids[like][len(drawn)] if like else f"{first_step}-{len(drawn)}"
            batch.update(tu.get_tensordict({"uid": [uid]}))
        drawn.extend(batch.get("uid").tolist())
        return batch

    def report():
        result = {"steps": trainer.steps, "validations": trainer.validations, "drawn": len(drawn)}
        result["outstanding"] = _count_tq_prompt_groups()
        result["early"] = len(getattr(trainer.replay_buffer, "_trained_early", ()))
        print(f"\nresult {name}", json.dumps(result | {"generated": inference.generated}, default=float))

    def stop():
        report()
        if plan.get("hang"):
            threading.Event().wait()
        raise Stop

    trainer._fetch_one_gen_batch, trainer.stop = draw, stop
    trainer.init()
    first_step = trainer.global_steps
    try:
        trainer.fit(inference)
    except Stop:
        return
    report()


if __name__ == "__main__":
    folder, uids = Path(sys.argv[1]), {}
    start_ray()
    tq.init(configure({}, folder).transfer_queue)
    for name, plan in json.loads(sys.argv[2]).items():
        try:
            run(name, plan, folder, uids)
        except rollq.RollqError as error:
            print(f"\nresult {name}", json.dumps({"error": f"{type(error).__name__}: {error}"}))
    threading.Event().wait()
