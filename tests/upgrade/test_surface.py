"""Every released name, parameter, default, flag, setting, metric, route and JSON key is still there."""

import pytest

from tests.upgrade.programs import surface
from tests.upgrade.release import FROZEN
from tests.upgrade.showroom import showroom

RELEASED = set((FROZEN / "surface.txt").read_text().splitlines())
# Changes that no working program can notice.
REPLACED = {
    # None was refused wherever padding was needed, and still is.
    "collate() has the default pad_token_id=None": "collate() has the default pad_token_id=0",
}


def requirements(lines):
    return {line for line in lines if " requires " in line}


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    with showroom(tmp_path_factory.mktemp("surface")) as addresses:
        return set(surface.listing(**addresses))


def test_nothing_released_is_gone(today):
    gone = {REPLACED.get(line, line) for line in RELEASED - requirements(RELEASED)} - today
    assert not gone, "\n".join(sorted(gone))


def test_nothing_released_requires_more(today):
    def released(subject):
        return any(line.startswith(f"{subject} is ") for line in RELEASED)

    added = [line for line in requirements(today) - RELEASED if released(line.partition(" requires ")[0])]
    assert not added
