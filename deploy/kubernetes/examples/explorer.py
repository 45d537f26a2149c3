"""Stands in for an explorer: publishes groups of random rollouts."""

import os
import random

from rollq import EID, Experience, Producer

index = os.environ["JOB_COMPLETION_INDEX"]
with Producer("train") as producer:
    for step in range(4):
        group = [
            Experience(
                eid=EID(batch=step, task=index, run=run),
                tokens=random.choices(range(1000), k=64),
                reward=random.random(),
                info={"model_version": step},
            )
            for run in range(8)
        ]
        # Under this id, a restarted pod stores nothing twice.
        producer.publish(group, write_id=f"explorer-{index}-step-{step}")
