"""The throughput trial with payloads in S3. The server is a MinIO on the same machine."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.options import BUCKETS, Options
from benchmarks.sections import throughput
from benchmarks.tables import Table


def run(options: Options) -> dict[str, Any]:
    # Short writes never reach the store, and it has no use for the tokens' distribution.
    shapes = [shape for shape in options.shapes if shape != "short"]
    narrowed = replace(options, shapes=shapes, distributions=options.distributions[:1])
    return throughput.measure(narrowed, options.among(*BUCKETS)) if shapes else {}


def tables(data: dict[str, Any]) -> Iterator[Table]:
    return throughput.tables(data)
