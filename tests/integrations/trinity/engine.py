"""A training engine whose weights are a step number, and which writes down what it is given."""

import asyncio
import json
from pathlib import Path


class Engine:
    def __init__(self, config):
        self.folder = Path(config.checkpoint_job_dir)
        self.model = self.folder / "model.txt"
        self.train_step_num = int(self.model.read_text()) if self.model.exists() else 0
        faults = self.folder / "faults.json"
        self.faults = json.loads(faults.read_text()) if faults.exists() else {}

    async def prepare(self):
        pass

    async def train_step(self, batch):
        step = self.train_step_num + 1
        with (self.folder / "trained.jsonl").open("a") as log:
            print(json.dumps([step, [one.tokens.tolist() for one in batch]]), file=log)
        if step == self.faults.get("hang_in"):
            await asyncio.Event().wait()
        if step == self.faults.get("raise_in"):
            raise RuntimeError("out of memory")
        self.train_step_num = step
        return {}

    async def save_checkpoint(self, **_):
        if self.train_step_num <= self.faults.get("last_saved", self.train_step_num):
            self.model.write_text(str(self.train_step_num))


def trained(folder):
    """The batches by step since this was last called."""
    log = folder / "trained.jsonl"
    batches = dict(map(json.loads, log.read_text().splitlines()))
    log.unlink()
    return batches
