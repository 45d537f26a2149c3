"""The file that `save_input` appends to."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import InvalidInput, Unavailable
from rollq.pipeline import input_file
from rollq.pipeline.input_file import InputFile
from tests.support.service import experience


@pytest.fixture
def path(tmp_path):
    return tmp_path / "input.jsonl"


def save(path, number):
    InputFile(path).write([experience(reward=float(number))] * 2, write_id=str(number))


def saved(path):
    return [json.loads(line)["reward"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("append", "share"), list(itertools.product(range(3), (0, 0.7, 1))))
@pytest.mark.parametrize("earlier", [[], [0]])
def test_a_write_cut_short_anywhere_is_stored_once_by_its_repeat(path, monkeypatch, earlier, append, share):
    calls, real = itertools.count(), input_file._append

    def fill_the_disk(file, chunks):
        if next(calls) != append:
            return real(file, chunks)
        data = b"".join(chunks)
        real(file, [data[: int(len(data) * share)]])
        raise OSError("No space left on device")

    for number in earlier:
        save(path, number)
    with monkeypatch.context() as patch:
        patch.setattr(input_file, "_append", fill_the_disk)
        with pytest.raises(Unavailable, match=r"input\.jsonl: No space"):
            save(path, 1)
    for number in (2, 1, 2):
        save(path, number)
    assert sorted(saved(path)) == sorted([*earlier, 1, 2] * 2)


def test_writers_can_share_a_file(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: save(path, number // 4), range(24)))
    assert sorted(saved(path)) == sorted([*range(6)] * 2)


def test_lines_that_were_there_are_kept(path):
    path.write_text('{"reward": 7}')
    save(path, 1)
    assert saved(path) == [7, 1, 1]


def test_a_deleted_file_starts_afresh(path):
    save(path, 1)
    path.unlink()
    save(path, 1)
    assert saved(path) == [1, 1]


def test_one_bad_experience_saves_none(path):
    save(path, 1)
    bad = experience(info={"handle": object()})
    with pytest.raises(InvalidInput, match=f"{bad.eid.uid}.*handle"):
        InputFile(path).write([experience(), bad], write_id="2")
    assert saved(path) == [1, 1]


def test_a_path_that_cannot_be_written_is_found_at_the_start(path):
    path.mkdir()
    with pytest.raises(Unavailable, match="cannot save the input"):
        InputFile(path).prepare()
