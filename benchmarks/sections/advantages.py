"""GRPO advantages over one step's experiences, in the caller's process."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import rollq
from benchmarks import clients, contenders, trials
from benchmarks.options import Options
from benchmarks.tables import Table, ms, times


def run(options: Options) -> dict[str, Any]:
    size = {"count": options.size(2048, quick=128), "repeats": 2 * options.repeats + 1}
    seconds = {}
    if options.databases:
        seconds["rollq"] = trials.advantages(rollq.create_operator("grpo").process, clients.pack, **size)
    if any(system.startswith("trinity") for system in options.systems):
        trial = "benchmarks.peers.trinity_rft:advantages"
        seconds["Trinity-RFT"] = contenders.run_once(options, "trinity-embedded", trial, **size)
    return {"count": size["count"], "seconds": seconds} if seconds else {}


def tables(data: dict[str, Any]) -> Iterator[Table]:
    medians = {system: median(seconds) for system, seconds in data["seconds"].items()}
    rows = [
        [system, ms(seconds), times(seconds / min(medians.values()))] for system, seconds in medians.items()
    ]
    title = f"GRPO advantages of {data['count']:,} typical experiences"
    yield Table(title, ["system", "median", "over the fastest"], rows)
