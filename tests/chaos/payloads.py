"""The payload store of a run: its faults, and what is left in it at the end."""

import asyncio
import time
from pathlib import Path

from rollq.transport.folder import MARKER
from tests.support.s3 import BUCKET, S3
from tests.support.service import eventually

# Short, so that the run sees orphans collected, and that a long outage outlasts the signed URLs.
GRACE = 16.0


class Folder:
    """Killing it takes it from its path, as a lost mount does."""

    def __init__(self, folder):
        self._path, self._away = Path(folder) / "payloads", Path(folder) / "payloads-away"
        self.settings = {"payloads": self._path, "payload_grace": GRACE}

    def kill(self):
        self._path.rename(self._away)

    def start(self):
        self._away.rename(self._path)

    def sizes(self):
        try:
            return {path.name: path.stat().st_size for path in self._path.iterdir()}
        except FileNotFoundError:
            return self.sizes()


class Bucket(S3):
    def __init__(self, folder):
        super().__init__(Path(folder) / "s3")
        self.settings = {"payloads": f"s3://{BUCKET}/run", "payload_grace": GRACE, "env": self.credentials()}

    def sizes(self):
        return {one["path"]: one["size"] for one in self.client("run").list().collect()}


def stall_before_commits(flag, journal):
    """In a client's process: while the file `flag` exists, a write stops once it has put its objects."""
    from rollq.producers import placing

    commit = placing.upload

    async def stall(*arguments):
        if flag.exists():
            journal.add("stalled")
            await asyncio.Future()
        return await commit(*arguments)

    placing.upload = stall


def kill_before_commit(site, fault):
    producer = fault.choose([one for one in site.clients if one.client.name.endswith("-write")])
    (flag := producer.folder / f"{producer.client.name}.stalls").touch()
    eventually(lambda: producer.has("stalled"), timeout=120)
    producer.kill()
    flag.unlink()
    time.sleep(fault.seconds)
    producer.start()


def surplus(store, stats):
    """For each buffer, the bytes of its objects beyond what its items need, after the grace period."""
    deadline = time.monotonic() + 2 * GRACE
    while True:
        found = {name: -one["store_bytes"] for name, one in stats.items()}
        for name, size in store.sizes().items():
            if name != MARKER:
                # An empty file is an orphan too.
                found[name.partition(".")[0]] += max(size, 1)
        if not any(found.values()) or time.monotonic() > deadline:
            return found
        time.sleep(0.5)
