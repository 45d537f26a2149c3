"""How much the comparison with TransferQueue depends on choices of method, each changed by itself."""

from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

from benchmarks import clients
from benchmarks.options import SYSTEMS, Options
from benchmarks.peers import launch
from benchmarks.servers import deployment
from benchmarks.tables import Table, times

PEER = "transferqueue"
METHODS = {
    "cold": "Servers just started, and warmed with 256 experiences",
    "usual": "As in the throughput section",
    "newest": "Read newest first",
    "tags": "TransferQueue gets its scalars as tags",
}


def run(options: Options) -> dict[str, Any]:
    counts = {shape: options.count(shape) for shape in ("typical", "long") if shape in options.shapes}
    data: dict[str, list[Any]] = {system: [] for system in options.among("sqlite", PEER) if counts}
    for _, system in product(range(options.repeats), data):
        if system == PEER:
            methods = {"newest": {"order": "newest"}, "tags": {"tags": True}}
            data[system].append(launch.run_trial(options.peers, PEER, "vary", counts=counts, methods=methods))
        else:
            with deployment(system) as servers:
                methods = {"newest": {"order": "newest"}}
                data[system].append(clients.run_trial(servers.url, "vary", counts=counts, methods=methods))
    return data


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = []
    for shape, (method, label) in product(next(iter(data.values()))[0], METHODS.items()):
        rates = [
            median(one[shape].get(method, one[shape]["usual"]) for one in rounds) for rounds in data.values()
        ]
        ratio = times(rates[0] / rates[1]) if len(rates) == 2 else ""
        rows.append([shape, label, *(f"{rate:,.0f}" for rate in rates), ratio])
    yield Table(
        "Experiences a second, by method", ["shape", "method", *map(SYSTEMS.get, data), "ratio"], rows
    )
