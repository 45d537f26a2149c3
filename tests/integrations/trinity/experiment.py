"""An experiment's YAML, and an explorer without inference. As a script, it runs experiments on Ray."""

import asyncio
import json
import os
import secrets
import sys
from pathlib import Path

import ray
from omegaconf import OmegaConf
from trinity.buffer.pipelines import ExperiencePipeline
from trinity.buffer.task_scheduler import get_taskset_scheduler
from trinity.common.config import load_config
from trinity.common.experience import EID, Experience
from trinity.manager.state_manager import StateManager
from trinity.trainer.trainer import Trainer
from trinity.utils.plugin_loader import load_plugins

from rollq.integrations.trinity import PLUGIN_DIR
from tests.integrations.jobs import start_ray

PLUGINS = {
    "TRINITY_PLUGIN_DIRS": os.pathsep.join([str(PLUGIN_DIR), str(Path(__file__).with_name("plugins"))])
}
YAML = """
project: tests
algorithm: {algorithm_type: grpo, repeat_times: 2}
model: {model_path: none, max_model_len: 64, max_response_tokens: 16}
cluster: {node_num: 1, gpu_per_node: 2}
buffer:
  batch_size: 2
  explorer_input:
    default_workflow_type: math_workflow
    taskset: {path: none}
data_processor: {experience_pipeline: {save_input: false}}
synchronizer: {sync_method: checkpoint, sync_interval: 1000}
trainer: {save_interval: 2, enable_preview: false}
"""


def write_yaml(folder, name, settings):
    """`settings` are by dotted key."""
    config = OmegaConf.create(YAML)
    for key, value in {"name": name, "checkpoint_root_dir": str(folder), **settings}.items():
        OmegaConf.update(config, key, value)
    OmegaConf.save(config, path := folder / f"{name}.yaml")
    return path


def load(path):
    load_plugins()
    return load_config(path).check_and_update()


def rollouts(step, questions, version=0, **info):
    """Never the same twice, so that a test can tell a stored rollout from a new one."""
    return [
        Experience(
            eid=EID(batch=step, task=task, run=run),
            tokens=[question, secrets.randbelow(10**9)],
            logprobs=[-1.0],
            reward=float(run),
            info={"model_version": version, "use_count": 0, **info},
        )
        for task, question in enumerate(questions)
        for run in range(2)
    ]


async def run(config, last_step):
    """Explore to `last_step`, or else to the end of the tasks, while the trainer trains."""
    pipeline = ray.remote(ExperiencePipeline).options(num_cpus=0).remote(config)
    trainer = Trainer.get_actor(config)
    await asyncio.gather(pipeline.prepare.remote(), trainer.prepare.remote())
    training = trainer.train.remote()
    state = StateManager(config.checkpoint_job_dir, explorer_name=config.explorer.name)
    saved = state.load_explorer()
    tasks, step, questions = get_taskset_scheduler(saved, config), saved.get("latest_iteration", 0), {}
    while step != last_step:
        step += 1
        try:
            questions[step] = [task.raw_task["question"] for task in await tasks.read()]
        except StopAsyncIteration:
            await pipeline.close.remote()
            await training
            break
        await pipeline.process.remote(Experience.serialize_many(rollouts(step, questions[step])))
        if step == 3:
            state.save_explorer(step, tasks.state_dict())
    print(f"\nexplored {config.name}", json.dumps(questions))
    await asyncio.Event().wait()


async def main(last_step, *paths):
    start_ray()
    await asyncio.gather(*(run(load(path), json.loads(last_step)) for path in paths))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
