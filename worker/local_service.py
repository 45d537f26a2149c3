"""`rollq.local()`: `rollq serve` as a child of a test, a notebook or a script."""

import asyncio
import atexit
import math
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_json

from rollq.core.errors import InvalidInput, Unavailable
from rollq.worker.local_nats import find_nats_server
from rollq.worker.settings import ServeSettings
from rollq.worker.tether import Tethered

_START_TIMEOUT = 120
# Clients read the prefix from the environment, so the service must agree. The other variables describe
# some other deployment, whose database a test must never open.
_INHERITED = ("ROLLQ_PREFIX", "ROLLQ_NATS_SERVER")


def _environment(settings: dict[str, Any]) -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if k.upper() in _INHERITED or k[:6].upper() != "ROLLQ_"}
    # The child must find the same rollq, also where `sys.path` was changed by hand.
    kept["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    return kept | {
        f"ROLLQ_{name.upper()}": str(value) if isinstance(value, str | Path) else to_json(value).decode()
        for name, value in settings.items()
        if value is not None
    }


def _with_keywords(message: str) -> str:
    """Spell the flags in a message of `rollq serve` as arguments, except in the commands that it quotes."""
    return re.sub(r"`.*?`|(?<= )--([a-z-]+)", lambda m: m[1].replace("-", "_") if m[1] else m[0], message)


class LocalService:
    """NATS and a worker on this machine. They stop with `close`, or when this process ends in any way."""

    def __init__(self, data_dir: str | Path | None = None, **settings: Any) -> None:
        if "url" in settings or "url_file" in settings:
            raise InvalidInput("a local service chooses its URL; read it from `service.url`, or give a port")
        checked = ServeSettings.load(**settings)
        find_nats_server(checked.nats_server)
        self._pid, self._url = os.getpid(), ""
        self._scratch = Path(tempfile.mkdtemp(prefix="rollq-"))
        self._url_file = self._scratch / "url"
        self.data_dir = self._scratch / "data" if data_dir is None else Path(data_dir).expanduser().absolute()
        self.log = self._scratch / "serve.log"
        """What the service prints, until it is closed."""
        settings = {"port": 0, **settings, "data_dir": self.data_dir, "url_file": self._url_file}
        self._process: Tethered | None = Tethered(
            [sys.executable, "-P", "-m", "rollq", "serve"],
            self.log,
            grace=math.ceil(checked.drain_timeout) + 15,
            env=_environment(settings),
        )
        atexit.register(self.close)

    @property
    def url(self) -> str:
        """What clients take as `url`. The first use waits until the service is ready."""
        return self._url or self._wait_until_ready()

    def _wait_until_ready(self) -> str:
        if self._process is None:
            raise Unavailable("this local service is closed")
        deadline = time.monotonic() + _START_TIMEOUT
        try:
            while not self._url_file.exists():
                if not self._process.running or time.monotonic() > deadline:
                    said = self.log.read_text(errors="replace").strip().removeprefix("rollq: ")
                    raise Unavailable(f"the local service did not start: {_with_keywords(said[-2000:])}")
                time.sleep(0.01)
        except BaseException:
            self.close()
            raise
        self._url = self._url_file.read_text().strip()
        return self._url

    def close(self) -> None:
        """Finish the requests in hand and stop. The data is deleted unless `data_dir` was given."""
        # A forked child inherits this object, but the service is its parent's.
        if self._process is not None and self._pid == os.getpid():
            process, self._process = self._process, None
            atexit.unregister(self.close)
            process.stop()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def __enter__(self) -> Self:
        self._wait_until_ready()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def local(data_dir: str | Path | None = None, **settings: Any) -> LocalService:
    """Start NATS and a worker on a free loopback port. Use it with `with` or `async with`, or call `close`.

    The data goes to a temporary folder unless `data_dir` names one. `settings` are those of `rollq serve`,
    such as `buffers=[BufferConfig(...)]` or `db="postgresql://..."`.
    """
    return LocalService(data_dir, **settings)
