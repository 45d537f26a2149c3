"""A release's own code, from the repository's history. Freezing and benchmarks run it, and no test does."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path
from subprocess import PIPE

from tests.support.processes import ROOT, Worker, clean_environment
from tests.upgrade import snapshot

COMMITS = {"0.1.0": "2e6d37e", "0.2.0": "b32f0a4"}


class Release:
    """Runs processes in which `import rollq` finds the release."""

    def __init__(self, folder, version="0.1.0"):
        folder = Path(folder)
        archive = subprocess.check_output(["git", "archive", COMMITS[version]], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter="data")
        self.version, self.folder, self.env = version, folder, {"PYTHONPATH": str(folder / "src")}
        found = self.output("-c", "import rollq; print(rollq.__file__)")
        assert Path(found).is_relative_to(folder), f"{found} is not the release"

    def python(self, *arguments):
        options = {"cwd": ROOT, "env": clean_environment(**self.env), "stdin": PIPE, "stdout": PIPE}
        return subprocess.Popen([sys.executable, *arguments], text=True, **options)

    def output(self, *arguments):
        with self.python(*arguments) as process:
            output, _ = process.communicate()
        assert process.returncode == 0
        return output

    def worker(self, nats, url, folder):
        return Worker(nats.url, url, *snapshot.worker_flags(folder), env=self.env)

    def stories(self, part, nats, folder):
        return "-m", "tests.upgrade.stories", part, self.version, nats.url, folder
