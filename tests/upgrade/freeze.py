"""Make the files in frozen/ again: `python -m tests.upgrade.freeze [VERSION]...`.

Run it after changing a story. It needs the repository's history, and no test runs it. The files come from the
releases' own code, so running it can never make a broken upgrade pass.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.processes import Nats, Postgres
from tests.upgrade import snapshot
from tests.upgrade.release import COMMITS, Release

_REFERENCE = "reference concepts judges pacing pytorch pipeline data chat-data systems"


def freeze_data(release, scratch, postgres):
    (folder := scratch / "before").mkdir(parents=True)
    if release.version != "0.1.0":
        (folder / "payloads").mkdir()
    url = postgres.create_database() if postgres else f"sqlite:///{folder}/rollq.db"
    with Nats(scratch / "nats-before") as nats:
        with release.worker(nats, url, folder):
            users = release.python(*release.stories("before", nats, folder))
            assert users.stdout.readline() == "Stop the worker.\n"
        users.communicate("\n")
        assert users.returncode == 0
        snapshot.take(folder, nats.url, url)

    copy = shutil.copytree(folder, scratch / "after")
    with Nats(scratch / "nats-after") as nats:
        url = snapshot.thaw(release.version, copy, nats.url, postgres)
        with release.worker(nats, url, copy):
            expected = json.loads(release.output(*release.stories("after", nats, copy)))
    (folder / "expected.json").write_text(json.dumps(expected))
    pack(folder, sorted(folder.iterdir()), f"{release.version}-{'postgres' if postgres else 'sqlite'}")


def freeze_programs(release):
    """The pages that have Python in them, the examples, and the names in the reference."""
    folder = release.folder
    # The reference leaves some names to the pages that it links to.
    reference = [folder / f"docs/{page}.md" for page in _REFERENCE.split()]
    (folder / "names.txt").write_text(release.output("-m", "tests.upgrade.names", *reference))
    pages = [
        page for page in (folder / "README.md", *folder.glob("docs/*.md")) if "```python" in page.read_text()
    ]
    examples = [*folder.glob("examples/**/*.py"), *folder.glob("examples/**/*.toml")]
    pack(folder, sorted([*pages, *examples, folder / "names.txt"]), f"{release.version}-programs")


def pack(folder, paths, name):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(snapshot.FROZEN / f"{name}.tar.xz", "w:xz") as tar:
        for path in paths:
            tar.add(path, path.relative_to(folder), filter=anonymous)


def freeze(version, scratch):
    release = Release(scratch / "release", version)
    if version != "0.1.0":
        freeze_programs(release)
    freeze_data(release, scratch / "sqlite", None)
    with Postgres(fsync="off") as postgres:
        freeze_data(release, scratch / "postgres", postgres)


if __name__ == "__main__":
    for version in sys.argv[1:] or COMMITS:
        with tempfile.TemporaryDirectory() as scratch:
            freeze(version, Path(scratch))
