"""The recipes of docs/systems.md."""

import os
import sys
from pathlib import Path

from rollq.worker.local_nats import Broker, find_nats_server
from rollq.worker.settings import ServeSettings
from tests.deploy.support import code_block
from tests.support.processes import Process

_JOBS = {
    "explorer.py": "rollq.Producer(config).write([{'prompt': 1}])",
    "trainer.py": "with rollq.Consumer(config, wait=True) as c: print('read', c.read(1)[0].raw_task)",
}


def test_the_script():
    with Process([sys.executable, "-c", code_block("systems.md", "python", "service.url")]) as script:
        assert script.wait() == 0, script.output
    assert script.output == "{'prompt': '2 + 2'}\n"


def test_the_slurm_job(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    for name, line in _JOBS.items():
        (tmp_path / name).write_text(
            f"import rollq\nconfig = rollq.BufferConfig(name='b', kind='task')\n{line}"
        )
    job = code_block("systems.md", "sh", "#SBATCH").replace("0.0.0.0", "127.0.0.1")
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {"PATH": path, "SLURM_TMPDIR": str(tmp_path), "SLURM_JOB_ID": "7"}
    with Process(["bash", "-c", job], env=env, cwd=tmp_path) as script:
        assert script.wait() == 0, script.output
    assert "read {'prompt': 1}" in script.output
    assert "worker stopped" in script.output


def test_other_machines_are_given_the_hosts_name(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node7")
    broker = Broker(find_nats_server(), ServeSettings(host="0.0.0.0", port=5000))
    assert (broker.url, broker.public_url) == ("nats://127.0.0.1:5000", "nats://node7:5000")
