"""The figures behind the charts. Large buffers are sampled, so that a chart costs the same at any size."""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollq.admin.admin import AsyncAdmin
from rollq.admin.reports import ItemInfo
from rollq.core.filters import State
from rollq.core.limits import MAX_PAGE_ITEMS

SAMPLE = MAX_PAGE_ITEMS
_BARS = 30
_POINTS = 80
_UNREAD: tuple[State, ...] = ("ready", "in_flight", "held", "stale")


def spread(first: int, last: int, count: int) -> list[int]:
    """One position from each of `count` equal stretches. A fixed stride could hit one run of each group."""
    span = last - first + 1
    count = min(count, span)
    edges = [first + span * index // count for index in range(count + 1)]
    draw = random.Random(0)
    return [draw.randrange(low, high) for low, high in itertools.pairwise(edges)]


async def _sample(admin: AsyncAdmin, name: str, total: int, state: State | None = None) -> list[ItemInfo]:
    if total <= SAMPLE:
        return await admin.list_items(name, limit=SAMPLE, state=state)
    first = await admin.list_items(name, limit=1, state=state)
    last = await admin.list_items(name, limit=1, state=state, newest_first=True)
    if not (first and last) or last[0].position < first[0].position:
        return []
    positions = spread(first[0].position, last[0].position, SAMPLE)
    return await admin.list_items(name, limit=SAMPLE, state=state, positions=positions)


def _round_width(low: int, high: int, most: int) -> int:
    """The least of 1, 2, 5, 10, 20… whose multiples cut the range into `most` bins or fewer."""
    widths = (step * 10**power for power in itertools.count() for step in (1, 2, 5))
    return next(int(width) for width in widths if high // width - low // width < most)


def histogram(series: Mapping[str, Sequence[int]], totals: Mapping[str, int]) -> list[dict[str, Any]]:
    """Bars with inclusive bounds. Each series is scaled from its sample to its total."""
    values = sorted(itertools.chain(*series.values()))
    if not values:
        return []
    low, high, usual = values[0], values[-1], values[(len(values) - 1) * 99 // 100]
    # One giant would squeeze all the others into a single bar, so a far tail shares the last one.
    tail = high - low > max(3 * (usual - low), _BARS)
    width = _round_width(low, usual if tail else high, _BARS)
    last = usual // width + 1 if tail else high // width
    counts = {key: Counter(min(value // width, last) for value in one) for key, one in series.items() if one}
    return [
        {
            "low": index * width,
            "high": high if tail and index == last else (index + 1) * width - 1,
            "tail": tail and index == last,
            "counts": {key: round(n[index] * totals[key] / len(series[key])) for key, n in counts.items()},
        }
        for index in range(low // width, last + 1)
    ]


def reward_curve(items: Sequence[ItemInfo]) -> list[dict[str, Any]]:
    """The mean of the finite rewards of each model version, or range of them, with its standard error."""
    pairs = [(i.model_version, i.reward) for i in items if i.reward is not None and math.isfinite(i.reward)]
    if not pairs:
        return []
    width = _round_width(min(pairs)[0], max(pairs)[0], _POINTS)
    bins = defaultdict(list)
    for version, reward in pairs:
        bins[version // width].append(reward)
    with np.errstate(all="ignore"):
        return [
            {
                "low": index * width,
                "high": (index + 1) * width - 1,
                "count": len(rewards),
                "mean": np.mean(rewards),
                "error": np.std(rewards, ddof=1) / math.sqrt(len(rewards)) if len(rewards) > 1 else 0.0,
            }
            for index, rewards in sorted(bins.items())
        ]


async def stored_charts(admin: AsyncAdmin, name: str) -> dict[str, Any]:
    """Rewards and lengths of experiences, or sizes and uses of tasks."""
    stats = await admin.stats(name)
    total = stats.written - stats.deleted
    items = await _sample(admin, name, total)
    total = total if total > SAMPLE else len(items)

    def bars(field: str) -> list[dict[str, Any]]:
        return histogram({"all": [getattr(item, field) for item in items]}, {"all": total})

    result = {"total": total, "sampled": len(items)}
    if stats.config.kind == "task":
        return result | {"size": bars("size"), "uses": bars("uses")}
    curve = reward_curve(items)
    unrewarded = len(items) - sum(point["count"] for point in curve)
    return result | {"reward": curve, "unrewarded": unrewarded, "tokens": bars("tokens")}


async def staleness_chart(admin: AsyncAdmin, name: str) -> dict[str, Any]:
    """How many model versions the unconsumed experiences are behind the newest, by state.

    Each state has its own sample, because a long run's few unread items would vanish among all the rest.
    """
    stats = await admin.stats(name)
    newest = stats.newest_model_version or 0
    ages: dict[str, list[int]] = {}
    totals: dict[str, int] = {}
    for state in _UNREAD:
        if total := getattr(stats, state):
            items = await _sample(admin, name, total, state)
            ages[state] = [max(newest - item.model_version, 0) for item in items]
            totals[state] = total if total > SAMPLE else len(items)
    return {
        "total": sum(totals.values()),
        "sampled": sum(map(len, ages.values())),
        "newest": newest,
        "staleness": histogram(ages, totals),
    }
