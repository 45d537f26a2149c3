"""For the scripts that the `ray_job` fixture runs."""

import os
import sys
from pathlib import Path

import ray


def start_ray():
    if "RAY_TMPDIR" not in os.environ or not (Path.home() / "ray_bootstrap_config.yaml").exists():
        sys.exit("Run scripts/test-integrations, which keeps Ray on this machine.")
    # Ray's CPUs are only tickets: with fewer than there are actors, some would never start.
    ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=2**27)
