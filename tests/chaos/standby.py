"""PostgreSQL with a synchronous standby."""

import asyncio
import contextlib
import shutil
import subprocess
from pathlib import Path

import asyncpg

from tests.support.processes import Postgres
from tests.support.service import eventually


def ask(server, sql):
    async def run():
        connection = await asyncpg.connect(f"{server.url}/postgres")
        try:
            return await connection.fetchval(sql)
        finally:
            await connection.close()

    return asyncio.run(run())


def url_of(ports):
    """Whichever of them is the primary."""
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"postgresql://rollq@{hosts}/postgres?target_session_attrs=primary"


class Pair:
    def __enter__(self):
        with contextlib.ExitStack() as stack:
            settings = {"synchronous_standby_names": "*", "wal_retrieve_retry_interval": "100ms"}
            self.primary = stack.enter_context(Postgres(**settings))
            self.standby = stack.push(Postgres(**settings))
            self.servers = self.primary, self.standby
            self._follow()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _on_the_standby(self, program, *arguments):
        command = [Path(self.standby.command[0]).with_name(program), "-D", self.standby.folder / "data"]
        subprocess.run([*command, *arguments], check=True, **self.standby._popen)

    def _follow(self):
        """Make the standby anew, as a copy of the primary."""
        shutil.rmtree(self.standby.folder / "data")
        self._on_the_standby("pg_basebackup", "-d", self.primary.url, "-R", "--checkpoint=fast", "--no-sync")
        self.start_standby()

    def start_standby(self):
        self.standby.start(wait=False).wait_for("ready to accept read.only connections")
        eventually(lambda: ask(self.primary, "SELECT sync_state = 'sync' FROM pg_stat_replication"))

    def promote(self):
        """With the primary down, let the standby take over, and make the other its standby."""
        if not self.standby.running:
            self.standby.start(wait=False).wait_for("ready to accept read.only connections")
        self._on_the_standby("pg_ctl", "--silent", "promote")
        self.primary, self.standby = self.standby, self.primary
        self._follow()

    def cut_waits(self, how="terminate"):
        """End the waits for the standby, which leaves those commits visible here alone. Returns how many."""
        waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        return ask(self.primary, f"SELECT count(pg_{how}_backend(pid)) {waiting}")
