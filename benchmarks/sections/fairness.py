"""How much the comparisons depend on choices of method, each changed by itself."""

from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

from benchmarks import contenders, trials
from benchmarks.options import SYSTEMS, Options
from benchmarks.tables import Table

PEER = "transferqueue"
METHODS = {
    "cold": "Servers just started, and warmed with 256 experiences",
    "memory": "Servers warmed by a whole trial, but memory not touched beforehand",
    "usual": "As in the throughput section",
    "newest": "Read newest first",
    "tags": "TransferQueue gets its scalars as tags",
}


def run(options: Options) -> dict[str, Any]:
    counts = {shape: options.count(shape) for shape in ("typical", "long") if shape in options.shapes}
    systems = options.among("sqlite", "sqlite-folder", PEER, "files") if counts else []
    data: dict[str, list[Any]] = {system: [] for system in systems}
    for _, system in product(range(options.repeats), data):
        methods: dict[str, dict[str, Any]] = {} if system == "files" else {"newest": {"order": "newest"}}
        if system == PEER:
            methods["tags"] = {"tags": True}
        data[system].append(contenders.run_once(options, system, trials.vary, counts=counts, methods=methods))
    return data


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = []
    for shape, (method, label) in product(next(iter(data.values()))[0], METHODS.items()):
        rates = [
            median(one[shape].get(method, one[shape]["usual"]) for one in rounds) for rounds in data.values()
        ]
        rows.append([shape, label, *(f"{rate:,.0f}" for rate in rates)])
    yield Table("Experiences a second, by method", ["shape", "method", *map(SYSTEMS.get, data)], rows)
