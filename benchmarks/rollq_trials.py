"""Trials of rollq alone, for a client process of any checkout. They use only its public names."""

import random
import re
import string
from pathlib import Path
from time import perf_counter
from typing import Any
from zlib import crc32

from benchmarks.clients import TIMEOUT, Rollq, new_config, pack_all
from benchmarks.trials import Case, settle
from benchmarks.workload import READ_SIZE, WrongData, as_sample, chunks, fingerprint, generate
from rollq import AsyncConsumer, AsyncProducer, BufferConfig


async def tasks(system: Rollq, **settings: Any) -> dict[str, Any]:
    """Write a `Case`'s count of tasks, then read them."""
    case, draw = Case(**settings), random.Random(0)
    written = [
        {
            "id": number,
            "prompt": "".join(draw.choices(f"{string.ascii_lowercase}    ", k=400)),
            "answer": "42",
        }
        for number in range(case.count)
    ]
    config, options = new_config(kind="task"), {"url": system.url, "timeout": TIMEOUT}
    async with AsyncProducer(config, **options) as producer, AsyncConsumer(config, **options) as consumer:
        await producer.write(written[:1])
        await consumer.read(1)
        settle()
        start = perf_counter()
        for some in chunks(written, case.sizes.write_size):
            await producer.write(some)
        middle = perf_counter()
        batches = [await consumer.read(len(some)) for some in chunks(written, READ_SIZE)]
        await batches[-1].ack()
        end = perf_counter()
    if [task.raw_task for batch in batches for task in batch] != written:
        raise WrongData("the tasks came back changed")
    first = crc32(written[0]["prompt"].encode())
    return {"first_sample": first, "write_seconds": middle - start, "read_seconds": end - middle}


def peak_memory(pid: int | str = "self") -> int:
    """The kernel's own high-water mark, which misses no spike as sampling would."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024


async def one_write(system: Rollq, name: str, count: int) -> dict[str, Any]:
    imported = peak_memory()
    samples = generate("long", count)
    async with AsyncProducer(BufferConfig(name=name), url=system.url, timeout=TIMEOUT) as producer:
        start = perf_counter()
        await producer.write(pack_all(samples))
        usage = {"seconds": perf_counter() - start, "growth": peak_memory() - imported}
    return usage | {"bytes": sum(one.nbytes for one in samples), "items": sorted(map(fingerprint, samples))}


async def one_read(system: Rollq, name: str, count: int) -> dict[str, Any]:
    imported = peak_memory()
    async with AsyncConsumer(name, url=system.url, batch_size=count, timeout=TIMEOUT) as consumer:
        start = perf_counter()
        batch = await consumer.read()
        usage = {"seconds": perf_counter() - start, "growth": peak_memory() - imported}
    return usage | {"items": sorted(fingerprint(as_sample(one)) for one in batch)}
