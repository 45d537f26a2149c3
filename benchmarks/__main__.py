"""Measure rollq and its peers in turn, on the same data, and print the tables."""

import argparse
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from time import perf_counter

import torch

from benchmarks import report
from benchmarks.options import SYSTEMS, Options
from benchmarks.sections import SECTIONS
from benchmarks.workload import DISTRIBUTIONS, SHAPES

CHOICES = {"sections": SECTIONS, "systems": SYSTEMS, "shapes": SHAPES, "distributions": DISTRIBUTIONS}
# The flags that default to one value in a full run and to another with --quick.
SIZES = {
    "repeats": (5, 1, "rounds that each median is taken over"),
    "shrink": (1, 16, "move only one in this many of each shape's experiences, for shorter turns"),
    "history_items": (1_000_000, 8000, "items in the history section's large database"),
    "steady_seconds": (180, 3, "length of the steady load"),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> tuple[list[str], Options, Path | None]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="Databases are put under TMPDIR: point it at the disk that you want measured.",
    )
    for name, choices in CHOICES.items():
        parser.add_argument(
            f"--{name}",
            nargs="+",
            choices=list(choices),
            metavar="NAME",
            help=f"any of {', '.join(choices)} (default: all)",
        )
    for name, (full, _, text) in SIZES.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=positive, metavar="N", help=f"{text} (default: {full:,})"
        )
    parser.add_argument("--quick", action="store_true", help="tiny sizes that only show the benchmark works")
    parser.add_argument(
        "--peers",
        type=Path,
        metavar="DIR",
        help="an existing environment with the peers (default: build .venv-peers)",
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="another checkout of rollq, whose workers and clients take turns with this one's "
        "in the sections concurrent, throughput, s3, small and memory",
    )
    parser.add_argument(
        "--workers",
        nargs="+",
        type=positive,
        default=[1],
        metavar="N",
        help="numbers of workers on PostgreSQL, which take turns in the section concurrent (default: 1)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="JSON file whose sections this run replaces (default: benchmarks/results.json, "
        "but none if the run is quick, has a baseline, or leaves out a system, shape or distribution)",
    )
    given = vars(parser.parse_args())
    if given["peers"] and not (given["peers"] / "bin/python").exists():
        parser.error(f"--peers: {given['peers']} is not a virtual environment")
    if given["baseline"] and not (given["baseline"] / "src/rollq").is_dir():
        parser.error(f"--baseline: {given['baseline']} is not a checkout of rollq")

    narrowed = any(given[name] for name in ("quick", "baseline", "systems", "shapes", "distributions"))
    out = given.pop("out") or (None if narrowed else report.RESULTS)
    for name, choices in CHOICES.items():
        given[name] = [choice for choice in choices if choice in (given[name] or choices)]
    for name, (full, quick, _) in SIZES.items():
        given[name] = given[name] or (quick if given["quick"] else full)
    return given.pop("sections"), Options(**given), out


def main() -> None:
    sections, options, out = parse()
    # Being terminated then stops the servers and deletes their gigabytes, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Idle torch threads spin, taking cores from the servers. Every system's processes inherit this.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

    results = json.loads(out.read_text()) if out and out.exists() else {}
    failed = []
    for name in sections:
        print(f"Measuring {name}...", file=sys.stderr)
        start = perf_counter()
        try:
            data = SECTIONS[name].run(options)
        except Exception:
            # The other sections' minutes need not be lost with this one.
            traceback.print_exc()
            failed.append(name)
            continue
        if data:
            results[name] = {**report.circumstances(), "quick": options.quick, "data": data}
            if out:
                out.write_text(json.dumps(results) + "\n")
            print(report.markdown(name, data), flush=True)
        print(f"{name} took {perf_counter() - start:.0f} s\n", file=sys.stderr)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
