"""Make the files in frozen/ again: `python -m tests.upgrade.freeze [package] [data]`.

Run it after changing a story. Only `package` needs the repository's history. Everything in
the files comes from the release, so running this can never make a broken upgrade pass.
"""

import json
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.processes import ROOT, Nats, Postgres
from tests.upgrade import snapshot
from tests.upgrade.release import COMMIT, FROZEN, Release

_PACKAGE = "src worker producers consumers examples/plain_client.py deploy/config/roles.conf"


def package(scratch):
    archive = subprocess.check_output(["git", "archive", COMMIT, *_PACKAGE.split()], cwd=ROOT)
    (FROZEN / "release.tar.xz").write_bytes(lzma.compress(archive))


def data(scratch):
    release = Release(scratch / "release")
    with Postgres(fsync="off") as postgres:
        for kind in ("sqlite", "postgres"):
            (folder := scratch / kind).mkdir()
            url = postgres.create_database() if kind == "postgres" else f"sqlite:///{folder}/rollq.db"
            with Nats(scratch / f"{kind}-before") as nats:
                with release.worker(nats.url, url):
                    release.call("stories:before", url=nats.url, folder=folder)
                snapshot.take(folder, nats.url, url)
            copy = shutil.copytree(folder, scratch / f"{kind}-copy")
            with Nats(scratch / f"{kind}-after") as nats:
                url = snapshot.thaw(copy, nats.url, postgres)
                with release.worker(nats.url, url):
                    expected = release.call("stories:after", url=nats.url, folder=copy)
            (folder / "expected.json").write_text(json.dumps(expected))
            _pack(folder, FROZEN / f"{kind}.tar.xz")


def _pack(folder, archive):
    with tarfile.open(archive, "w:xz") as tar:
        for file in sorted(folder.iterdir()):
            tar.add(file, file.name)


if __name__ == "__main__":
    for step in (package, data):
        if step.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                step(Path(scratch))
