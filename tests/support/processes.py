"""Real servers as child processes on loopback, for tests and benchmarks."""

import asyncio
import os
import pwd
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import asyncpg
import psutil

from rollq.worker.local_nats import find_nats_server

ROOT = Path(__file__).parents[2]
# A program that was unpacked rather than installed has its libraries beside it.
UNPACKED_LIBRARIES = os.pathsep.join(map(str, ROOT.glob(".tools/usr/lib/*-gnu")))


def free_port():
    """A port below those that outgoing connections get, so that it stays free across restarts."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port


def clean_environment(**extra):
    """The environment, without the developer's own rollq settings."""
    return {key: value for key, value in os.environ.items() if not key.startswith("ROLLQ_")} | extra


def gone(processes):
    """Whether all of these psutil processes have ended."""

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def popen(command, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, errors="replace", **pipes, **options)


class Process:
    """A child whose output is collected, and which is ready once a line matches `ready`."""

    stop_signal = signal.SIGTERM
    launch = staticmethod(popen)

    def __init__(self, command, ready=None, *, env=None, **popen):
        self.command = [str(part) for part in command]
        self.ready = ready
        self.lines = []
        self._popen = {"env": clean_environment(**(env or {})), **popen}
        self._changed = threading.Condition()
        self._child = None

    @property
    def pid(self):
        return self._child.pid

    @property
    def running(self):
        return self._child is not None and self._child.poll() is None

    @property
    def output(self):
        return "".join(self.lines)

    def start(self, wait=True):
        self._since, self._finished = len(self.lines), False
        self._child = self.launch(self.command, **self._popen)
        self._reader = threading.Thread(target=self._collect, args=(self._child,), daemon=True)
        self._reader.start()
        if wait and self.ready:
            try:
                self.wait_for(self.ready)
            except BaseException:
                self.kill()
                raise
        return self

    def _collect(self, child):
        with child.stdout:
            for line in child.stdout:
                with self._changed:
                    self.lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._finished = child is self._child
            self._changed.notify_all()

    def wait_for(self, pattern, timeout=90):
        """Return the first match in the output since the last start, waiting for it if need be."""

        def search():
            return re.search(pattern, "".join(self.lines[self._since :]))

        with self._changed:
            self._changed.wait_for(lambda: search() or self._finished, timeout)
            match = search()
        if match is None:
            raise RuntimeError(f"{self.command} never printed {pattern!r}:\n{self.output[-4000:]}")
        return match

    def signal(self, number):
        if self.running:
            self._child.send_signal(number)

    def wait(self, timeout=60):
        code = self._child.wait(timeout)
        self._reader.join(2)
        return code

    def kill(self):
        self.signal(signal.SIGKILL)
        return self.wait()

    def stop(self):
        if self._child is None:
            return None
        self.signal(signal.SIGCONT)
        self.signal(self.stop_signal)
        try:
            return self.wait(30)
        except subprocess.TimeoutExpired:
            return self.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Nats(Process):
    """A nats-server with default settings, plus `config`. Starting it again keeps its port and data."""

    def __init__(self, folder, config="", *, jetstream=True, port=None):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.port = port or free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        (folder / "nats.conf").write_text(config + "\n")
        command = [find_nats_server(), "-a", "127.0.0.1", "-p", self.port]
        command += ["-c", folder / "nats.conf"] if config else []
        command += ["-js", "-sd", folder] if jetstream else []
        super().__init__(command, "Server is ready")


def rollq_command(*arguments):
    return [sys.executable, "-m", "rollq", *map(str, arguments)]


class Worker(Process):
    """`rollq worker`. Other settings go in `flags`, or as keywords, which become ROLLQ_* variables."""

    def __init__(self, url, db, *flags, popen=None, env=None, **settings):
        env = {f"ROLLQ_{name.upper()}": str(value) for name, value in settings.items()} | (env or {})
        command = rollq_command("worker", "--url", url, "--db", db, *flags)
        super().__init__(command, "worker ready", env=env, **(popen or {}))


def find_postgres():
    """The folder with initdb and postgres, or None. Debian keeps them off PATH."""
    initdb = shutil.which("initdb")
    folders = [
        *([Path(initdb).resolve().parent] if initdb else []),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
        *sorted((ROOT / ".tools").glob("usr/lib/postgresql/*/bin"), reverse=True),
        *Path("/opt/homebrew/opt").glob("postgresql*/bin"),
        *Path("/usr/local/opt").glob("postgresql*/bin"),
    ]
    return next((f for f in folders if (f / "initdb").exists() and (f / "postgres").exists()), None)


def create_database(server_url):
    """Create an empty database, and return its URL."""
    name = f"test_{secrets.token_hex(6)}"

    async def create():
        connection = await asyncpg.connect(f"{server_url}/postgres")
        await connection.execute(f"CREATE DATABASE {name}")
        await connection.close()

    # The caller may be inside an event loop.
    thread = threading.Thread(target=asyncio.run, args=(create(),))
    thread.start()
    thread.join()
    return f"{server_url}/{name}"


class Postgres(Process):
    """A PostgreSQL server with default settings, plus `settings`. Leaving `with` deletes its data."""

    stop_signal = signal.SIGINT

    def __init__(self, parent=None, **settings):
        binaries = find_postgres()
        if binaries is None:
            raise RuntimeError("PostgreSQL is not installed; `make test` installs it")
        self.folder = Path(tempfile.mkdtemp(prefix="rollq-postgres-", dir=parent))
        popen = {"cwd": self.folder}
        if os.geteuid() == 0:
            # The server refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            popen |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        env = {"LC_ALL": "C", "LD_LIBRARY_PATH": UNPACKED_LIBRARIES}
        data = self.folder / "data"
        initdb = [binaries / "initdb", "-D", data, "-U", "rollq", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(initdb, check=True, capture_output=True, env=os.environ | env, **popen)
        self.port = free_port()
        self.url = f"postgresql://rollq@127.0.0.1:{self.port}"
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            **settings,
        }
        command = [
            binaries / "postgres",
            "-D",
            data,
            *(f"--{key}={value}" for key, value in settings.items()),
        ]
        super().__init__(command, "ready to accept connections", env=env, **popen)

    def create_database(self):
        return create_database(self.url)

    def crash(self):
        """Stop without a checkpoint or a goodbye, so that the next start has to recover."""
        self.signal(signal.SIGQUIT)
        self.wait()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
