"""How long `rollq.load` takes on each kind of file."""

import json
import random
import string
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq

import rollq
from benchmarks.options import Options
from benchmarks.servers import deployment
from benchmarks.tables import Table
from benchmarks.workload import WrongData

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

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
    from transformers import AutoTokenizer  # It takes seconds to import, and only this needs it.

    tokenizer, data = AutoTokenizer.from_pretrained(TOKENIZER), {}
    with tempfile.TemporaryDirectory() as folder, deployment("sqlite") as servers:
        for label, file in FILES.items():
            path, count = Path(folder, f"rows{file.suffix}"), options.size(file.rows, quick=20)
            _write(path, file, count)
            chat = {} if file.kind == "task" else {"tokenizer": tokenizer}
            _, *data[label] = (
                _rate(path, count, kind=file.kind, url=servers.url, **chat)
                for _ in range(1 + options.repeats)
            )
    return data


def _rate(path: Path, count: int, **how: Any) -> float:
    start = perf_counter()
    result = rollq.load(uuid4().hex, path, progress=False, **how)
    seconds = perf_counter() - start
    if result.stored != count:
        raise WrongData(f"{result.stored} of {count} rows were stored")
    return count / seconds


def _write(path: Path, file: File, count: int) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 6))) for _ in range(5000)]
    rows = [file.row(lambda length: " ".join(draw.choices(words, k=length))) for _ in range(count)]
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [[label, f"{median(rates):,.0f}"] for label, rates in data.items()]
    yield Table("Loading a file", ["file", "rows a second"], rows)
