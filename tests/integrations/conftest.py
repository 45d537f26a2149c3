"""scripts/test-integrations runs each folder here in its framework's environment."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from benchmarks.peers.launch import SETTINGS
from tests.support.processes import ROOT, Process, popen

# These must be set before a framework is imported.
os.environ |= SETTINGS | {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
# A framework's jobs start as they do for its users.
Process.launch = staticmethod(popen)
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


class RayJob(Process):
    """A script that starts a Ray of its own. Stopping it is SIGKILL for it and for all of that Ray."""

    def stop(self):
        listening = set()
        if self.running:
            job = psutil.Process(self.pid)
            job.suspend()
            processes = [*job.children(recursive=True), job]
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    sockets = process.net_connections()
                    listening |= {(one.laddr.ip, process.name()) for one in sockets if one.status == "LISTEN"}
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        code = self.wait()
        assert not [one for one in listening if one[0] not in LOOPBACK]
        return code


@pytest.fixture(scope="session")
def ray_job():
    # Ray keeps sockets in its directory, and their paths would be too long under pytest's.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")

        def job(module, *arguments, env):
            env = env | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
            return RayJob([sys.executable, "-m", module, *arguments], env=env, cwd=ROOT)

        yield job
