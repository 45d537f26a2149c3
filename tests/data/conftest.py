import json

import pytest

import rollq
from tests.support.service import unique


class Loads:
    """Loads and exports with one buffer, which does not exist at first."""

    def __init__(self, rq, folder):
        self.rq, self.folder, self.buffer = rq, folder, unique()

    def file(self, name, content):
        """Content is bytes, text, or rows for JSON Lines."""
        if isinstance(content, list):
            content = "".join(f"{json.dumps(row)}\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def load(self, source, kind="task", **options):
        return rollq.load(self.buffer, source, kind=kind, timeout=60, **self.rq.options, **options)

    def refusal(self, source, kind="task", **options):
        with pytest.raises(rollq.InvalidInput) as caught:
            self.load(source, kind, **options)
        return str(caught.value)

    def export(self, buffer, name, **filters):
        rollq.export(buffer, self.folder / name, timeout=60, **self.rq.options, **filters)
        return self.folder / name

    def items(self):
        return self.rq.admin.query(self.buffer, limit=None)

    def tasks(self):
        return [task.raw_task for task in self.items()]


@pytest.fixture
def loads(rq_sqlite, tmp_path):
    return Loads(rq_sqlite, tmp_path)


@pytest.fixture
def loads_on_both(rq, tmp_path):
    return Loads(rq, tmp_path)


@pytest.fixture
def small_writes(monkeypatch):
    monkeypatch.setattr("rollq.data.loading.writes.WRITE_ROWS", 4)
