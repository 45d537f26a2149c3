"""A client of any release that times `rollq.load` for each case on its input."""

import json
import sys
from time import perf_counter
from typing import Any
from uuid import uuid4

from transformers import AutoTokenizer

import rollq
from benchmarks.workload import WrongData

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(url: str, tokenizer: Any, case: dict[str, Any]) -> dict[str, Any]:
    chat = {} if case["kind"] == "task" else {"tokenizer": tokenizer}
    start = perf_counter()
    result = rollq.load(uuid4().hex, case["path"], kind=case["kind"], url=url, progress=False, **chat)
    seconds = perf_counter() - start
    if result.stored != case["count"]:
        raise WrongData(f"{result.stored} of {case['count']} rows were stored")
    return {**case, "seconds": seconds}


if __name__ == "__main__":
    loaded = AutoTokenizer.from_pretrained(TOKENIZER)
    for line in sys.stdin:
        print(json.dumps(load(sys.argv[1], loaded, json.loads(line))), flush=True)
