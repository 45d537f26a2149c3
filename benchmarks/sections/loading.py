"""How long `rollq.load` takes, beside the first release, on files that both load alike."""

import json
import random
import string
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.options import Options
from benchmarks.releases import take_turns
from benchmarks.tables import Table, at_most

Text = Callable[[int], str]


class File(NamedTuple):
    kind: str
    suffix: str
    rows: int
    row: Callable[[Text], dict[str, Any]]


def _chat(text: Text, answers: int) -> list[dict[str, str]]:
    turns = [("user", 30), ("assistant", 120)] * answers
    return [{"role": role, "content": text(words)} for role, words in turns]


def _pair(text: Text) -> dict[str, Any]:
    return {"prompt": text(30), "chosen": text(120), "rejected": text(120)}


def _task(text: Text) -> dict[str, Any]:
    return {
        "prompt": [{"role": "user", "content": text(60)}],
        "reward_model": {"style": "rule", "ground_truth": text(1)},
        "extra_info": {"split": "train", "answer": text(40)},
    }


FILES = {
    "SFT, one answer": File("sft", ".jsonl", 2000, lambda text: {"messages": _chat(text, 1)}),
    "SFT, eight answers": File("sft", ".jsonl", 300, lambda text: {"messages": _chat(text, 8)}),
    "DPO": File("dpo", ".jsonl", 1000, _pair),
    "Tasks, JSON Lines": File("task", ".jsonl", 10_000, _task),
    "Tasks, Parquet": File("task", ".parquet", 10_000, _task),
}


def run(options: Options) -> dict[str, Any]:
    if "sqlite" not in options.databases:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        cases = []
        for number, (label, file) in enumerate(FILES.items()):
            path, count = Path(folder, f"{number}{file.suffix}"), options.size(file.rows, quick=20)
            _write(path, file, count)
            cases.append({"label": label, "kind": file.kind, "path": str(path), "count": count})
        return take_turns("sqlite", "benchmarks.loader", cases, 2 * options.repeats)


def _write(path: Path, file: File, count: int) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 6))) for _ in range(5000)]
    rows = [file.row(lambda length: " ".join(draw.choices(words, k=length))) for _ in range(count)]
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = []
    for label in FILES:
        then, now = ([one for one in data[side] if one["label"] == label] for side in ("release", "today"))
        turns = [new["seconds"] / old["seconds"] for new, old in zip(now, then, strict=True)]
        rate = median(one["count"] / one["seconds"] for one in now)
        ratio = f"{at_most(median(turns), 1.5)}, turns {min(turns):.2f} to {max(turns):.2f}"
        rows.append([label, f"{rate:,.0f}", ratio])
    yield Table("Loading a file", ["file", "rows a second", "time over the first release's"], rows)
