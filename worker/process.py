"""The processes of `rollq worker` and `rollq serve`."""

import asyncio
import contextlib
import faulthandler
import gc
import logging
import os
import signal
import threading
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

import uvloop

from rollq.core.errors import InvalidInput, Unavailable
from rollq.core.memory import tune_for_serving
from rollq.worker import local_nats
from rollq.worker.monitoring import logs
from rollq.worker.service import running_worker
from rollq.worker.settings import ServeSettings, WorkerSettings

log = logging.getLogger(__name__)

# After the drain, for connections, files and NATS.
_TIME_TO_CLOSE = 12


def run_worker(settings: WorkerSettings) -> None:
    async def work() -> None:
        async with running_worker(settings):
            await asyncio.Future()

    _run(settings, work())


def run_serve(settings: ServeSettings) -> None:
    url_file = settings.url_file and settings.url_file.resolve()
    if url_file and url_file.exists() and not url_file.is_file():
        raise InvalidInput(f"url_file is set to {settings.url_file}, which is not a regular file")

    async def serve() -> None:
        async with local_nats.run_broker(settings) as nats:
            if url_file:
                # One that a killed service left would send clients to the wrong port.
                with contextlib.suppress(OSError):
                    url_file.unlink()
            db = settings.db or f"sqlite:///{settings.data_dir / 'rollq.db'}"
            async with running_worker(settings.model_copy(update={"url": nats.url, "db": db})) as worker:
                with _announced(nats.public_url, url_file):
                    await nats.supervise(worker.streams)

    _run(settings, serve())


@contextlib.contextmanager
def _announced(url: str, path: Path | None) -> Iterator[None]:
    """Keep the URL in a file while the block runs. It appears whole, so others can wait for it."""
    if path is None:
        yield
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{url}\n")
        draft.replace(path)
    except OSError as error:
        raise Unavailable(f"cannot write the URL to {path}: {error.strerror}") from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _give_up() -> None:
    """Whatever hangs, all that was confirmed is on disk, and the tether ends NATS."""
    log.error("still running long after the signal to stop, so exiting now; the threads were here:")
    faulthandler.dump_traceback()
    os._exit(1)


def _run(settings: WorkerSettings, service: Coroutine[Any, Any, None]) -> None:
    """Run until a signal cancels the service, which then drains. A second signal ends it at once."""

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(service)
        stop_signals = signal.SIGTERM, signal.SIGINT

        def stop() -> None:
            for number in stop_signals:
                signal.signal(number, signal.SIG_DFL)
            task.cancel()
            last_resort = threading.Timer(settings.drain_timeout + _TIME_TO_CLOSE, _give_up)
            last_resort.daemon = True
            last_resort.start()

        for number in stop_signals:
            loop.add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    logs.configure(settings.log_format, settings.log_level)
    tune_for_serving()
    # Rows are many, short-lived and free of cycles.
    gc.set_threshold(50_000, 10, 10)
    uvloop.run(main())
