"""Peak resident memory of the worker and the clients while one huge write and one huge batch pass."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.clients import TIMEOUT, new_config, pack_all
from benchmarks.options import DATABASES, SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table, at_most, judged, mb
from benchmarks.workload import SHAPES, Fingerprints, as_sample, fingerprints, generate, verify
from rollq import BufferConfig, Consumer, Producer

WORKER_LIMIT = 400e6


def run(options: Options) -> dict[str, Any]:
    count = options.size(2 * 10**9, quick=10**8) // SHAPES["long"].mean_bytes
    data = {}
    for database in options.among(*DATABASES, "sqlite-folder", "sqlite-s3"):
        config = new_config()
        with deployment(database) as servers:
            size, written, producer = _in_new_process(_write, servers.url, config, count)
            consumer = _in_new_process(_read, servers.url, config.name, written)
            worker = _peak(servers.worker.pid)
        data[database] = {"bytes": size, "worker_peak": worker, "producer": producer, "consumer": consumer}
    return data


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _peak(pid: int | str = "self") -> int:
    """The kernel's own high-water mark, which misses no spike as sampling would."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024


def _write(url: str, config: BufferConfig, count: int) -> tuple[int, Fingerprints, dict[str, float]]:
    imported = _peak()
    samples = generate("long", count)
    with Producer(config, url=url, timeout=TIMEOUT) as producer:
        start = perf_counter()
        producer.write(pack_all(samples))
        usage = {"seconds": perf_counter() - start, "growth": _peak() - imported}
    return sum(sample.nbytes for sample in samples), fingerprints(samples), usage


def _read(url: str, name: str, written: Fingerprints) -> dict[str, float]:
    imported = _peak()
    with Consumer(name, url=url, batch_size=len(written), timeout=TIMEOUT) as consumer:
        start = perf_counter()
        batch = consumer.read()
        usage = {"seconds": perf_counter() - start, "growth": _peak() - imported}
    verify(written, map(as_sample, batch))
    return usage


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [
            SYSTEMS[database],
            mb(result["bytes"]),
            judged(mb(result["worker_peak"]), f"< {mb(WORKER_LIMIT)}", result["worker_peak"] < WORKER_LIMIT),
            *(
                at_most(result[client]["growth"] / result["bytes"], 2 if database in DATABASES else 1.5)
                for client in ("producer", "consumer")
            ),
            *(f"{result[client]['seconds']:.1f} s" for client in ("producer", "consumer")),
        ]
        for database, result in data.items()
    ]
    header = ["system", "data", "worker", "producer over data", "consumer over data", "write", "read"]
    yield Table("Peak memory for one write and one batch; a client's includes the data", header, rows)
