"""A batch by source and by group, and a task by group. Rewards and lengths are those of whole runs."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from rollq.admin.browsing import BatchId, Browser, Search
from rollq.admin.opening import open_items, pages
from rollq.admin.reports import ItemInfo
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_BATCH_ITEMS, MAX_PAGE_ITEMS
from rollq.ui.charts import reward_lines
from rollq.ui.experiment import marks_of
from rollq.ui.runs import Run, compare, runs_of

T = TypeVar("T")
Summary = dict[str, Any]

_LISTED_GROUPS = 200
_TASK_ITEMS = 20_000
_DOTS = 64
# How many times the usual distance from the median makes a group odd.
_ODD = 3
# What is usual is taken from this many earlier batches, if they have enough groups of the source.
_EARLIER_BATCHES, _ENOUGH_GROUPS = 3, 8


def _split(things: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    parts = defaultdict(list)
    for thing in things:
        parts[key(thing)].append(thing)
    return list(parts.values())


def _figures(runs: Sequence[Run]) -> Summary:
    lengths = [sum(step.tokens for step in run.steps) for run in runs]
    rewards = sorted(run.reward for run in runs if run.counted and run.reward is not None)
    return {
        "source": runs[0].steps[0].source,
        "runs": len(runs),
        "mean_reward": compare(runs)[0],
        # Evenly through them, with the lowest and the highest.
        "rewards": [rewards[round(at)] for at in np.linspace(0, len(rewards) - 1, min(len(rewards), _DOTS))],
        "not_finite": sum(run.reward is not None and not math.isfinite(run.reward) for run in runs),
        "mean_length": sum(lengths) / len(lengths),
        "longest": max(lengths),
    }


def _group(runs: Sequence[Run]) -> Summary:
    members = [step for run in runs for step in run.steps]
    return _figures(runs) | {
        "group": members[0].group,
        "task_id": members[0].task_id,
        "versions": sorted({one.model_version for one in members}),
        "states": sorted({(one.state, one.drop_reason or "") for one in members}),
        "written_at": max(one.written_at for one in members),
    }


def oddness(values: Sequence[float | None], usual: Sequence[float | None]) -> list[float]:
    """How far each is from the median of the `usual` ones, in their spread. Outliers move neither much."""
    if not (known := np.array([value for value in usual if value is not None])).size:
        return [0.0] * len(values)
    with np.errstate(all="ignore"):
        median = np.median(known)
        distances = abs(known - median)
        # The factors turn both into standard deviations. With rewards of 0 and 1, the first is often 0.
        spread = max(1.48 * np.median(distances), 1.25 * distances.mean(), 0.05 * abs(median))
        return [0.0 if one is None or one == median else float(abs(one - median) / spread) for one in values]


def _mark_odd(groups: Sequence[Summary], earlier: Sequence[Summary]) -> None:
    """These are all of one source, since another's rewards and lengths have another scale."""
    usual = earlier if len(earlier) >= _ENOUGH_GROUPS else [*earlier, *groups]
    rewards, lengths = (
        oddness([one[figure] for one in groups], [one[figure] for one in usual])
        for figure in ("mean_reward", "mean_length")
    )
    for group, reward, length in zip(groups, rewards, lengths, strict=True):
        scores = {"reward": math.inf if group["not_finite"] else reward, "length": length}
        group["oddness"] = max(scores.values())
        group["odd"] = [figure for figure, score in scores.items() if score > _ODD]


def _runs_by_group(items: Sequence[ItemInfo]) -> list[list[Run]]:
    return [runs_of(members) for members in _split(items, lambda item: item.group)]


def _by_source(groups: Sequence[list[Run]]) -> dict[str | None, list[list[Run]]]:
    return {some[0][0].last.source: some for some in _split(groups, lambda runs: runs[0].last.source)}


async def _earlier(admin: Browser, name: str, batch: BatchId) -> list[list[Run]]:
    """The groups of the batches before this one. Against those, it shows if a whole source has jumped."""
    groups = []
    for number in range(max(batch.number - _EARLIER_BATCHES, 1), batch.number):
        # It may have been voided or forgotten.
        with contextlib.suppress(InvalidInput):
            search = Search(name, batch=batch._replace(number=number))
            groups += _runs_by_group(await admin.page(search, MAX_PAGE_ITEMS))
    return groups


async def batch(admin: Browser, search: Search) -> Summary:
    if search.batch is None:
        raise InvalidInput("say which batch, with consumer and batch")
    record = await admin.batch_record(search.buffer, search.batch)
    items = await admin.page(Search(search.buffer, batch=search.batch), MAX_BATCH_ITEMS)
    by_group, earlier = _runs_by_group(items), _by_source(await _earlier(admin, search.buffer, search.batch))
    sources, groups = [], []
    for source, some in _by_source(by_group).items():
        before = earlier.get(source, [])
        _mark_odd(summaries := [_group(runs) for runs in some], [_figures(runs) for runs in before])
        groups += summaries
        reward_before = compare([*itertools.chain(*before)])[0]
        sources.append(_figures([*itertools.chain(*some)]) | {"groups": len(some), "before": reward_before})
    return record | {
        "deleted": record["items"] - len(items),
        "group_count": len(groups),
        "tokens": sum(one.tokens for one in items),
        "mean_reward": compare([*itertools.chain(*by_group)])[0],
        "versions": sorted({one.model_version for one in items}),
        "sources": sorted(sources, key=lambda one: one["source"] or ""),
        "groups": sorted(groups, key=lambda one: -one["oddness"])[:_LISTED_GROUPS],
    }


async def _marks(admin: Browser, name: str, items: Sequence[ItemInfo]) -> list[Summary | None]:
    marks: list[Summary | None] = []
    for page in pages(items):
        marks += map(marks_of, (await open_items(admin, name, page)).values())
    return marks


async def task(admin: Browser, search: Search) -> Summary:
    if not search.filters.get("task_id"):
        raise InvalidInput("say which task, with task_id")
    items = await admin.page(search, _TASK_ITEMS, backwards=True)
    by_group = _runs_by_group(items[::-1])
    listed = by_group[-_LISTED_GROUPS:]
    groups, runs = [_group(some) for some in listed], [*itertools.chain(*by_group)]
    if is_experiment := (await admin.stats(search.buffer)).experiment is not None:
        marks = await _marks(admin, search.buffer, [some[0].last for some in listed])
        groups = [group | {"episode": one} for group, one in zip(groups, marks, strict=True)]
    return {
        "is_experiment": is_experiment,
        "cut": len(items) == _TASK_ITEMS,
        "group_count": len(by_group),
        "runs": sum(run.counted for run in runs),
        "mean_reward": compare(runs)[0],
        "reward": reward_lines([run.last for run in runs if run.counted]),
        "groups": groups,
        "sample": by_group[-1][0].steps[0].position if items else None,
    }
