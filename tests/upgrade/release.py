"""The release, unpacked from the frozen archive so that no test needs the repository's history."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.processes import ROOT, Process, clean_environment, rollq_command

COMMIT = "2e6d37e"
FROZEN = Path(__file__).with_name("frozen")


def unpack(archive, folder):
    with tarfile.open(FROZEN / archive) as tar:
        tar.extractall(folder, filter="data")
    return Path(folder)


class Release:
    """Runs processes in which `import rollq` finds the release."""

    def __init__(self, folder):
        self.folder = unpack("release.tar.xz", folder)
        self.roles = (self.folder / "deploy/config/roles.conf").read_text()
        self.env = {"PYTHONPATH": str(self.folder / "src")}
        found = self.python("-c", "import rollq; print(rollq.__file__)")
        assert Path(found).is_relative_to(self.folder), f"{found} is not the release"

    def python(self, *arguments, **env):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=clean_environment(**self.env, **env),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return done.stdout

    def command(self, function, **arguments):
        """The command that calls a function of `programs`, such as "tour:everything", and prints JSON."""
        return [sys.executable, "-m", "tests.upgrade.programs", function, json.dumps(arguments, default=str)]

    def call(self, function, **arguments):
        return json.loads(self.python(*self.command(function, **arguments)[1:]).splitlines()[-1])

    def worker(self, url, db, **settings):
        env = {f"ROLLQ_{name.upper()}": str(value) for name, value in settings.items()}
        return Process(rollq_command("worker", "--url", url, "--db", db), "worker ready", env=self.env | env)
