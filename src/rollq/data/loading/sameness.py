"""Comparing what a row gives today with what an earlier load stored for it."""

import json
import os
from typing import Any

import numpy as np

from rollq.core.checks import brief
from rollq.data.exporting.tagged import tag
from rollq.data.loading.items import seal
from rollq.items.records import open_record
from rollq.items.task import Task


def _task(task: Task) -> Any:
    summary, record = seal(task)
    return open_record(record, summary.size)["task"]


def _spelled(value: Any) -> str:
    return json.dumps(tag(value), sort_keys=True)


def signs(item: Any) -> set[str]:
    """Two items that share one came from the same row, though perhaps under other options."""
    if isinstance(item, Task):
        return {_spelled(_task(item))}
    # Rows that differ only in their images have the same tokens.
    if not item.messages or item.multi_modal_inputs:
        return {str(item.eid.suffix)}
    return {
        str(item.eid.suffix),
        repr([one.tolist() for one in (item.tokens, item.chosen) if one is not None]),
    }


def difference(item: Any, stored: Any) -> str | None:
    """Why a task or an exported experience is not the stored one. None if it is."""
    changed = "the source or the options have changed"
    if item.source != stored.source:
        return f"it was stored under the source {brief(stored.source)}"
    if not isinstance(item, Task):
        # Whatever the row lacks may have been set since.
        for name, value in vars(item).items():
            if value is None or (isinstance(value, dict | list) and not value):
                setattr(stored, name, value)
        stored.fields = {name: stored.fields[name] for name in item.fields if name in stored.fields}
        return None if seal(item).record == seal(stored).record else changed
    new, old = _task(item), _task(stored)
    if _spelled(new) == _spelled(old):
        return (
            None if item.priority == stored.priority else f"its priority was {stored.priority}, so {changed}"
        )
    key = next(
        (key for key in (*new, *old) if _spelled(new.get(key, ())) != _spelled(old.get(key, ()))), None
    )
    if key not in new or key not in old:
        return changed
    return f"its {brief(key)} was {brief(old[key])} and is now {brief(new[key])}, so {changed}"


def training_difference(item: Any, stored: Any) -> str | None:
    """Like `difference`, for SFT and DPO rows. Only what a trainer is given counts."""

    def differs(*names: str) -> bool:
        values = ((getattr(one, name, one.fields.get(name)) for one in (item, stored)) for name in names)
        return not all(np.array_equal(*pair) for pair in values)

    if not differs("tokens", "chosen", "rejected"):
        inputs, earlier = (one.multi_modal_inputs or {} for one in (item, stored))
        if not all(np.array_equal(inputs.get(name, ()), earlier.get(name, ())) for name in inputs | earlier):
            return "its images are others, so they or the processor have changed"
        if not differs("prompt_length", "action_mask", "chosen_mask", "rejected_mask"):
            return None
        return "its mask is another, so the source or the options have changed"
    cause = "the source, the tokenizer or the options have changed"
    new, old = ((one.prompt_text or "") + (one.response_text or "") for one in (item, stored))
    if new == old:
        return f"its tokens are others, so {cause}"
    start = max(len(os.path.commonprefix([new, old])) - 24, 0)  # noqa: RUF071 (these are not paths)
    was, now = old[start : start + 56], new[start : start + 56]
    return f"its text had {brief(was)} and now has {brief(now)}, so {cause}"
