"""The processes of `rollq worker` and `rollq serve`."""

import asyncio
import contextlib
import ctypes
import gc
import os
import platform
import signal
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

import uvloop

from rollq.core.errors import Unavailable
from rollq.core.limits import MIB
from rollq.worker import local_nats
from rollq.worker.monitoring import logs
from rollq.worker.service import running_worker
from rollq.worker.settings import ServeSettings, WorkerSettings


def run_worker(settings: WorkerSettings) -> None:
    async def work() -> None:
        async with running_worker(settings):
            await asyncio.Future()

    _run(settings, work())


def run_serve(settings: ServeSettings) -> None:
    program = local_nats.prepare(settings)

    async def serve() -> None:
        async with local_nats.run_broker(program, settings) as nats:
            db = settings.db or f"sqlite:///{settings.data_dir / 'rollq.db'}"
            async with running_worker(settings.model_copy(update={"url": nats.url, "db": db})):
                with _announced(nats.url, settings.url_file):
                    await nats.wait()
                    raise nats.failure()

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


def _keep_freed_memory() -> None:
    """Have glibc reuse message-sized blocks. By default it frees each, and faults in the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in ((trim_threshold, 64 * MIB), (mmap_threshold, 16 * MIB), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def _run(settings: WorkerSettings, service: Coroutine[Any, Any, None]) -> None:
    """Run until a signal cancels the service, which then drains. A second signal ends it at once."""

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(service)
        stop_signals = signal.SIGTERM, signal.SIGINT

        def stop() -> None:
            for number in stop_signals:
                signal.signal(number, signal.SIG_DFL)
            task.cancel()

        for number in stop_signals:
            loop.add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    logs.configure(settings.log_format, settings.log_level)
    _keep_freed_memory()
    # Rows are many, short-lived and free of cycles. Left alone, the collector keeps rescanning them and
    # everything that was imported.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    uvloop.run(main())
