"""The figures behind the charts. Large buffers are sampled, so that a chart costs the same at any size."""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollq.admin.browsing import LISTED_AT_ONCE, Browser, Search
from rollq.admin.reports import ItemInfo, Stats
from rollq.core.filters import State

SAMPLE = 5000
_BARS = 30
_POINTS = 80
_UNREAD: tuple[State, ...] = ("ready", "in_flight", "held", "stale")


def spread(first: int, last: int, count: int) -> list[int]:
    """One position from each of `count` equal stretches. A fixed stride could hit one run of each group."""
    span = last - first + 1
    count = min(count, span)
    edges = [first + span * index // count for index in range(count + 1)]
    draw = random.Random(first)
    return [draw.randrange(low, high) for low, high in itertools.pairwise(edges)]


async def _sample(admin: Browser, search: Search, stats: Stats) -> list[ItemInfo]:
    """About `SAMPLE` items. Every position has the same chance, whatever has been deleted around it."""
    total = stats.written - stats.deleted
    if total <= SAMPLE:
        return await admin.page(Search(search.buffer, {"position_max": stats.written}), SAMPLE)
    found: list[ItemInfo] = []
    last = covered = drawn = 0
    # Each window of positions starts at a stored item, so that a deleted stretch costs nothing.
    while start := await admin.list_items(
        search.buffer, limit=1, position_min=last + 1, position_max=stats.written
    ):
        if drawn >= SAMPLE + LISTED_AT_ONCE:
            await search.progress(min(len(found) / SAMPLE, 1))
        first = start[0].position
        last = min(first + total * LISTED_AT_ONCE // SAMPLE - 1, stats.written)
        covered += last - first + 1
        if count := covered * SAMPLE // total - drawn:
            async with admin.turn():
                found += await admin.list_items(
                    search.buffer, limit=count, positions=spread(first, last, count)
                )
            drawn += count
    return found


def _round_width(low: int, high: int, most: int) -> int:
    """The least of 1, 2, 5, 10, 20… whose multiples cut the range into `most` bins or fewer."""
    widths = (step * 10**power for power in itertools.count() for step in (1, 2, 5))
    return next(int(width) for width in widths if high // width - low // width < most)


def histogram(series: Mapping[str, Mapping[int, int]], scale: float = 1) -> list[dict[str, Any]]:
    """Bars with inclusive bounds, from how often each value occurs. `scale` turns a sample into its whole."""
    occurrences = sorted(pair for one in series.values() for pair in one.items())
    if not occurrences:
        return []
    values, ranks = [value for value, _ in occurrences], np.cumsum([count for _, count in occurrences])
    low, high, usual = values[0], values[-1], values[np.searchsorted(ranks, (ranks[-1] - 1) * 99 // 100 + 1)]
    # One giant would squeeze all the others into a single bar, so a far tail shares the last one.
    tail = high - low > max(3 * (usual - low), _BARS)
    width = _round_width(low, usual if tail else high, _BARS)
    last = usual // width + 1 if tail else high // width
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    for key, one in series.items():
        for value, count in one.items():
            counts[key][min(value // width, last)] += count
    return [
        {
            "low": index * width,
            "high": high if tail and index == last else (index + 1) * width - 1,
            "tail": tail and index == last,
            "counts": {key: round(one[index] * scale) for key, one in counts.items()},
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


async def stored_charts(admin: Browser, search: Search) -> dict[str, Any]:
    """Rewards and lengths of experiences, or sizes and uses of tasks."""
    stats = await admin.stats(search.buffer)
    items = await _sample(admin, search, stats)
    total = stats.written - stats.deleted
    total = total if total > SAMPLE else len(items)
    scale = total / max(len(items), 1)

    def bars(field: str) -> list[dict[str, Any]]:
        return histogram({"all": Counter(getattr(item, field) for item in items)}, scale)

    result = {"total": total, "sampled": len(items)}
    if stats.config.kind == "task":
        return result | {"size": bars("size"), "uses": bars("uses")}
    curve = reward_curve(items)
    unrewarded = round((len(items) - sum(point["count"] for point in curve)) * scale)
    return result | {"reward": curve, "unrewarded": unrewarded, "tokens": bars("tokens")}


async def staleness_chart(admin: Browser, search: Search) -> dict[str, Any]:
    """How many model versions the unconsumed experiences are behind the newest, by state.

    These are counted in full, because a long run's few unread items would vanish in a sample.
    """
    stats = await admin.stats(search.buffer)
    states = [state for state in _UNREAD if getattr(stats, state)]
    versions: dict[str, Counter[int]] = {}

    async def progress(share: float) -> None:
        await search.progress((len(versions) + share) / len(states))

    for state in states:
        versions[state] = await admin.count_versions(
            replace(search, filters={"state": state}, progress=progress)
        )
    newest = max([stats.newest_model_version or 0, *itertools.chain(*versions.values())])
    ages = {
        state: {newest - version: count for version, count in one.items()} for state, one in versions.items()
    }
    total = sum(one.total() for one in versions.values())
    return {"total": total, "sampled": total, "newest": newest, "staleness": histogram(ages)}
