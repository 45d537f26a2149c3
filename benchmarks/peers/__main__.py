"""Runs one trial of one peer inside the peers' environment. `launch.py` starts it."""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

import ray

from benchmarks import trials


def start(system: str, directory: Path) -> trials.OpenBuffer:
    if system != "trinity-embedded":
        # Ray's CPUs are only tickets: with fewer than there are actors, some would never start.
        ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)

    # Each peer takes seconds to import.
    if system == "transferqueue":
        from benchmarks.peers import transfer

        return transfer.jagged()
    from benchmarks.peers import trinity_rft

    if system == "trinity-queue":
        return trinity_rft.queue()
    return trinity_rft.sql(directory, in_actor=system == "trinity-sql")


def run(directory: Path, system: str, trial: str, arguments: dict[str, Any]) -> Any:
    if trial == "advantages":
        from benchmarks.peers import trinity_rft

        return trinity_rft.advantages(**arguments)
    try:
        return asyncio.run(getattr(trials, trial)(start(system, directory), **arguments))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    if "RAY_TMPDIR" not in os.environ or not (Path.home() / "ray_bootstrap_config.yaml").exists():
        sys.exit("Run `python -m benchmarks`, which keeps Ray on this machine.")
    directory = Path(sys.argv[1])
    (directory / "result.json").write_text(json.dumps(run(directory, **json.loads(sys.argv[2]))))
