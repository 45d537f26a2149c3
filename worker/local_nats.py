"""The `nats-server` that `rollq serve` starts."""

import asyncio
import contextlib
import ipaddress
import json
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from rollq.core.errors import InvalidInput, Unavailable
from rollq.worker.settings import ServeSettings
from rollq.worker.tether import Tethered

# A sound server stops in milliseconds. One whose disk is full may never do so.
_GRACE = 5


@dataclass(frozen=True)
class Broker:
    url: str
    process: Tethered
    log: Path

    async def wait(self) -> None:
        while self.process.running:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    def failure(self) -> Unavailable:
        lines = self.log.read_text(errors="replace").splitlines()[-3:]
        return Unavailable("\n".join([f"nats-server stopped; {self.log} ends with:", *lines]))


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
        "nats-server is not installed. Get it with `apt-get install nats-server` or "
        "`brew install nats-server`, or run `make setup` in rollq's checkout, which needs no root. "
        "If it is somewhere else, say where with --nats-server or ROLLQ_NATS_SERVER"
    )


def _check_address(settings: ServeSettings) -> None:
    host, port = settings.host, settings.port
    if (
        settings.user
        or settings.nkey_file
        or settings.credentials_file
        or settings.tls_ca
        or settings.tls_cert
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
            "or if NATS runs there already, use it with `rollq worker --url URL --db URL`"
        ) from None


def _configuration(settings: ServeSettings, scratch: Path) -> str:
    options = {
        "host": settings.host,
        "port": settings.port or -1,
        "ports_file_dir": str(scratch),
        "jetstream": {"store_dir": str(settings.data_dir.absolute())},
    }
    if settings.token:
        options["authorization"] = {"token": settings.token.get_secret_value()}
    return "\n".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in options.items())


async def _listening_port(scratch: Path, process: Tethered) -> int | None:
    while process.running:
        for path in scratch.glob("*.ports"):  # noqa: ASYNC240 (start-up, with nothing else running)
            # The file may be caught half written.
            with contextlib.suppress(ValueError):
                return int(json.loads(path.read_text())["nats"][0].rpartition(":")[2])
        await asyncio.sleep(0.01)
    return None


def prepare(settings: ServeSettings) -> str:
    """Fail before anything is created if NATS cannot start. Returns the program."""
    program = find_nats_server(settings.nats_server)
    _check_address(settings)
    try:
        settings.data_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Unavailable(f"cannot create the data folder: {error}; choose another --data-dir") from None
    return program


@contextlib.asynccontextmanager
async def run_broker(program: str, settings: ServeSettings) -> AsyncIterator[Broker]:
    log = settings.data_dir / "nats-server.log"
    # The token goes into a private file: a command line is for every user of the machine to see.
    with tempfile.TemporaryDirectory(prefix="rollq-") as folder:
        scratch = Path(folder)
        (scratch / "nats.conf").write_text(_configuration(settings, scratch))
        process = Tethered([program, "--config", scratch / "nats.conf"], log, grace=_GRACE)
        try:
            port = await _listening_port(scratch, process)
            shutil.rmtree(scratch)
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
            broker = Broker(
                f"nats://[{host}]:{port}" if ":" in host else f"nats://{host}:{port}", process, log
            )
            if port is None:
                raise broker.failure()
            yield broker
        finally:
            process.stop()
