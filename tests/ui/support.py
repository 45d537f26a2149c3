"""What the tests of the viewer and of the commands share."""

import json
import os

import pytest

from rollq.items import records
from tests.support.processes import Process, rollq_command

# The viewer's tests run on PostgreSQL with a bucket. Those that ask the store for more run on SQLite too.
on_both_databases = pytest.mark.parametrize("rq", ["postgres", "sqlite"], indirect=True)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def write_undecodable(producer, item):
    """Store an item in a format from the future, which workers accept since they open no record."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "VERSION", 99)
        producer.write([item])


def without_torch(folder):
    """Variables under which a child process cannot import torch."""
    (folder / "torch.py").write_text("raise ModuleNotFoundError('no torch here', name='torch')")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


class Viewer(Process):
    """`rollq ui` on a free port, without torch."""

    def __init__(self, service, folder, *flags):
        command = rollq_command("ui", "--port", 0, *flags)
        ready = r"viewer at (http://127\.0\.0\.1:(\d+))/(\S*) "
        super().__init__(command, ready, env=service.env | without_torch(folder))

    def start(self):
        self.url, self.port, self.query = super().start().wait_for(self.ready).groups()
        return self
