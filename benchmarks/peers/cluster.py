"""The Ray cluster of a peer's trial."""

import os
import sys
from pathlib import Path

import ray


def join() -> None:
    """The first process starts the cluster, and those that follow connect to it."""
    if "RAY_TMPDIR" not in os.environ or not (Path.home() / "ray_bootstrap_config.yaml").exists():
        sys.exit("Run `python -m benchmarks`, which keeps Ray on this machine.")
    address = Path.home() / "ray_address"
    if address.exists():
        ray.init(address=address.read_text(), namespace="bench", log_to_driver=False)
        return
    # Ray's CPUs are only tickets: with fewer than there are actors, some would never start.
    ray.init(address="local", namespace="bench", num_cpus=4, include_dashboard=False, log_to_driver=False)
    address.write_text(ray.get_runtime_context().gcs_address)
