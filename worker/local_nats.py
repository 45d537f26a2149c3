"""The `nats-server` that `rollq serve` starts, and restarts after its disk has been full."""

import asyncio
import contextlib
import ipaddress
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rollq.core.errors import InvalidInput, Unavailable
from rollq.worker import disks
from rollq.worker.settings import ServeSettings
from rollq.worker.tether import Tethered

if TYPE_CHECKING:
    from rollq.worker.ingest.jetstream import Streams

log = logging.getLogger(__name__)

_CONFIG = Path(__file__).with_name("nats-server.conf")
# A sound server stops in milliseconds. One whose disk is full may never do so.
_GRACE = 5
_WATCH_INTERVAL = 0.25
_FAILED_WRITE = re.compile(r"no space left on device|quota exceeded|file too large|out of resources", re.I)
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def find_nats_server(configured: Path | None = None) -> str:
    if configured is not None:
        if found := shutil.which(configured.absolute()) or shutil.which(configured):
            return str(found)
        raise InvalidInput(f"nats_server is set to {configured}, which is not a program")
    # Debian installs it in /usr/sbin, which ordinary users do not have on their PATH.
    places = [os.environ.get("PATH", os.defpath), "/usr/sbin", str(Path(sys.prefix, "bin"))]
    if found := shutil.which("nats-server", path=os.pathsep.join(places)):
        return found
    raise Unavailable(
        "nats-server is not installed. It is one file, which needs no root: put it on PATH or in "
        f"{Path(sys.prefix, 'bin')}. Get it from https://github.com/nats-io/nats-server/releases, with "
        "`brew install nats-server`, or with `apt-get download nats-server` and `dpkg -x` "
        "(`apt-get install nats-server` also starts a service on port 4222). "
        "If it is somewhere else, say where with ROLLQ_NATS_SERVER"
    )


def _check_address(settings: ServeSettings) -> None:
    host, port = settings.host, settings.port
    if (
        settings.user
        or settings.nkey_file
        or settings.credentials_file
        or settings.tls_ca
        or settings.tls_cert
        or settings.tls_handshake_first
    ):
        raise InvalidInput(
            "rollq serve takes a token only; for users or TLS, run your own NATS and `rollq worker`"
        )
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if settings.token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise InvalidInput(
                f"--host {host} lets other machines connect, so it needs a token: set ROLLQ_TOKEN"
            )
        socket.create_server(address, family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise Unavailable(
            f"cannot listen on {host}:{port} ({cause}). Choose another --port, "
            "or if NATS runs there already, as it does once Debian's package is installed, stop it with "
            "`systemctl disable --now nats-server` or use it with `rollq worker --url URL --db URL`"
        ) from None


def _knows_sync_interval(program: str) -> bool:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace").stdout
    except OSError as error:
        raise Unavailable(f"cannot run {program}: {error.strerror}; is it built for this machine?") from None
    version = re.search(r"(\d+)\.(\d+)", said)
    return version is not None and (int(version[1]), int(version[2])) >= (2, 10)


class Broker:
    def __init__(self, program: str, settings: ServeSettings) -> None:
        self._program, self._settings = program, settings
        self._folder = settings.data_dir.absolute()
        self._log = self._folder / "nats-server.log"
        self._log_read = 0
        self._disk_is_full = f"the disk that holds {self._folder} is full; free some space, or set retention"
        self._port = settings.port
        self._storage: dict[str, Any] = {"store_dir": str(self._folder), "max_file_store": disks.ROOM}
        if _knows_sync_interval(program):
            # By default a confirmed publish can wait two minutes for the disk.
            self._storage["sync_interval"] = "always"
        self._process: Tethered | None = None

    @property
    def url(self) -> str:
        """For this machine."""
        return self._url_at(_EVERYWHERE.get(self._settings.host, self._settings.host))

    @property
    def public_url(self) -> str:
        """For every machine that may connect."""
        return self._url_at(socket.gethostname()) if self._settings.host in _EVERYWHERE else self.url

    def _url_at(self, host: str) -> str:
        return f"nats://[{host}]:{self._port}" if ":" in host else f"nats://{host}:{self._port}"

    @property
    def _running(self) -> bool:
        return self._process is not None and self._process.running

    def _launch(self, *, jetstream: bool, ports_folder: str = "") -> None:
        # NATS would allow three quarters of what is free now, which after a full disk is next to nothing.
        held = sum(path.stat().st_size for path in self._folder.glob("jetstream/**/*.blk"))
        share = (shutil.disk_usage(self._folder).free + held) * 3 // 4
        self._storage["max_file_store"] = max(self._storage["max_file_store"], share)
        token = self._settings.token
        options = {
            "HOST": self._settings.host,
            "PORT": self._port or -1,
            "PORTS_FILE_DIR": ports_folder,
            "AUTHORIZATION": {"token": token.get_secret_value()} if token else {},
            "JETSTREAM": jetstream and self._storage,
        }
        env = {f"ROLLQ_NATS_{key}": json.dumps(value, ensure_ascii=False) for key, value in options.items()}
        self._process = Tethered(
            [self._program, "--config", _CONFIG], self._log, grace=_GRACE, env={**os.environ, **env}
        )

    async def start(self) -> None:
        self._log.write_bytes(b"")
        with tempfile.TemporaryDirectory(prefix="rollq-") as folder:
            self._launch(jetstream=True, ports_folder=folder)
            while not (port := _listening_port(Path(folder))):
                if not self._running:
                    raise self._failure()
                await asyncio.sleep(0.01)
        self._port = port

    def stop(self) -> None:
        if self._process is not None:
            self._process.stop()

    async def _restart(self, *, jetstream: bool) -> None:
        assert self._process is not None
        await asyncio.to_thread(self._process.stop, patience=1)
        self._news()
        self._launch(jetstream=jetstream)

    async def supervise(self, streams: "Streams") -> NoReturn:
        """Raise when the server dies, and restart it when JetStream has broken.

        After one failed write, NATS 2.9 hangs without a word and 2.15 refuses that stream for good. So
        while the disk is full the server runs without JetStream, and clients can be told what is wrong.
        """
        while True:
            await asyncio.sleep(_WATCH_INTERVAL)
            broken = not self._running or _FAILED_WRITE.search(self._news()) or streams.hung
            suspect = broken or shutil.disk_usage(self._folder).free < disks.ROOM
            full = suspect and not await asyncio.to_thread(disks.has_room, self._folder)
            if not (full or self._running):
                raise self._failure()
            if full or broken:
                await self._mend(streams, full=bool(full))

    async def _mend(self, streams: "Streams", *, full: bool) -> None:
        if full:
            log.warning("publishes are waiting: %s", self._disk_is_full)
            with streams.suspended(self._disk_is_full):
                await self._restart(jetstream=False)
                while self._running and not await asyncio.to_thread(disks.has_room, self._folder):  # noqa: ASYNC110
                    await asyncio.sleep(_WATCH_INTERVAL)
                await self._restart(jetstream=True)
            log.warning("the disk has room again, and JetStream is restarting")
        else:
            log.warning("restarting nats-server, which hangs or failed to write; was its disk full?")
            with streams.suspended("nats-server is restarting"):
                await self._restart(jetstream=True)

    def _news(self) -> str:
        """What the server has logged since the last call."""
        with contextlib.suppress(OSError), self._log.open("rb") as file:
            start = file.seek(min(self._log_read, file.seek(0, os.SEEK_END)))
            news = file.read()
            self._log_read = start + len(news)
            return news.decode(errors="replace")
        return ""

    def _failure(self) -> Unavailable:
        if not disks.has_room(self._folder):
            return Unavailable(self._disk_is_full)
        lines = self._log.read_text(errors="replace").splitlines()[-3:]
        return Unavailable("\n".join([f"nats-server stopped; {self._log} ends with:", *lines]))


def _listening_port(folder: Path) -> int | None:
    for path in folder.glob("*.ports"):
        # The file may be caught half written.
        with contextlib.suppress(ValueError):
            return int(json.loads(path.read_text())["nats"][0].rpartition(":")[2])
    return None


def _claim_folder(folder: Path, stack: contextlib.ExitStack) -> None:
    """Two servers on one folder would overwrite each other's streams."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Unavailable(f"cannot create the data folder: {error}; choose another") from None
    try:
        stack.callback(os.close, disks.claim(folder / "serve.lock"))
    except BlockingIOError:
        raise Unavailable(f"another worker is using the data folder {folder}; choose another") from None
    except OSError as error:
        # SQLite refuses to go without locks. With PostgreSQL, the folder holds only the publish backlog.
        log.debug("cannot lock %s: %s", folder, error)


@contextlib.asynccontextmanager
async def run_broker(settings: ServeSettings) -> AsyncIterator[Broker]:
    # Nothing is created unless NATS can start.
    broker = Broker(find_nats_server(settings.nats_server), settings)
    _check_address(settings)
    with contextlib.ExitStack() as stack:
        _claim_folder(settings.data_dir, stack)
        # Without a `db`, SQLite is in this folder and gives the same warning.
        if settings.db:
            disks.warn_if_remote(settings.data_dir)
        stack.callback(broker.stop)
        try:
            await broker.start()
        except OSError as error:
            raise Unavailable(f"cannot start nats-server in {settings.data_dir}: {error}") from None
        yield broker
