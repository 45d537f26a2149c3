"""Print saved results as Markdown tables, and draw the throughput chart."""

import argparse
import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks.sections import SECTIONS

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"
CHART = HERE.parent / "docs/performance.svg"


def circumstances() -> dict[str, str]:
    """When and where a section was measured; the sections of one file may come from several runs."""
    describe = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=HERE, capture_output=True, text=True
    )
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "commit": describe.stdout.strip() or "unknown",
        "machine": (
            f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, "
            f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
        ),
    }


def markdown(section: str, data: Any) -> str:
    return "\n".join(table.markdown() for table in SECTIONS[section].tables(data) if table.rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "results", nargs="?", type=Path, default=RESULTS, help="default: benchmarks/results.json"
    )
    parser.add_argument("--chart", type=Path, default=CHART, help="default: docs/performance.svg")
    arguments = parser.parse_args()
    if not arguments.results.exists():
        parser.error(f"there is no {arguments.results}: run `make bench` first")
    results = json.loads(arguments.results.read_text())

    for name in filter(results.__contains__, SECTIONS):
        result = results[name]
        warning = " A quick run: its figures mean nothing." if result["quick"] else ""
        print(f"## {name}\n\n{result['date']}, commit {result['commit']}, {result['machine']}.{warning}\n")
        print(markdown(name, result["data"]))
    if charted := results.get("concurrent") or results.get("throughput"):
        from benchmarks.chart import draw  # Only this needs matplotlib.

        draw(charted["data"], arguments.chart)


if __name__ == "__main__":
    main()
