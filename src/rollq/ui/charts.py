"""The figures behind the charts. Large buffers are sampled, so that a chart costs the same at any size."""

import itertools
import math
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollq.admin.browsing import LISTED_AT_ONCE, Browser, Search
from rollq.admin.reports import ItemInfo, Stats
from rollq.core.filters import State
from rollq.ui.runs import counts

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


def _apart_from_evaluations(search: Search, stats: Stats) -> Search:
    """Their rewards are of other tasks, so they are drawn only when they are asked for."""
    return (
        search
        if stats.experiment is None or "evaluation" in search.filters
        else search.narrowed(evaluation=False)
    )


async def _sample(admin: Browser, search: Search, stats: Stats) -> tuple[list[ItemInfo], int]:
    """All matches or about `SAMPLE` of them, each with the same chance, and how many they are of."""
    stored = stats.written - stats.deleted
    total = await admin.count_matches(search) if search.filters or search.batch or search.needle else stored
    search = _apart_from_evaluations(replace(search, sort=None), stats).narrowed(position_max=stats.written)
    # To find a sample of rare matches, more positions would have to be tried than there are matches.
    if search.batch or total * total <= SAMPLE * stored:
        return (everything := await admin.page(search, max(total, SAMPLE))), len(everything)
    listing = replace(search, needle=None)
    found: list[ItemInfo] = []
    last = covered = drawn = 0
    # Each window of positions starts at a listed item, so that a stretch without any costs nothing.
    while start := await admin.page(listing.beyond(last), 1):
        if drawn >= SAMPLE + LISTED_AT_ONCE:
            await search.progress(min(len(found) / SAMPLE, 1))
        first = start[0].position
        last = min(first + total * LISTED_AT_ONCE // SAMPLE - 1, stats.written)
        covered += last - first + 1
        if count := covered * SAMPLE // total - drawn:
            async with admin.turn():
                chosen = listing.narrowed(positions=spread(first, last, count)).filters
                listed = await admin.list_items(search.buffer, limit=count, **chosen)
            found += await admin.sift(search, listed)
            drawn += count
    return found, total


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


def _point(low: int, width: int, rewards: Sequence[float]) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        error = np.std(rewards, ddof=1) / math.sqrt(len(rewards)) if len(rewards) > 1 else 0.0
        mean = np.mean(rewards)
    return {"low": low, "high": low + width - 1, "count": len(rewards), "mean": mean, "error": error}


def reward_lines(items: Sequence[ItemInfo]) -> list[dict[str, Any]]:
    """Each source's mean finite reward by model version or range of them, with its standard error.

    Sources are never averaged together, since their rewards have different scales.
    """
    rewarded = [(one, one.reward) for one in items if one.reward is not None and math.isfinite(one.reward)]
    if not rewarded:
        return []
    versions = [item.model_version for item, _ in rewarded]
    width = _round_width(min(versions), max(versions), _POINTS)
    bins: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for item, reward in rewarded:
        bins[item.source or ""][item.model_version // width * width].append(reward)
    return [
        {"source": source, "points": [_point(low, width, some) for low, some in sorted(points.items())]}
        for source, points in sorted(bins.items())
    ]


async def stored_charts(admin: Browser, search: Search) -> dict[str, Any]:
    """Rewards and lengths of experiences, or sizes and uses of tasks."""
    stats = await admin.stats(search.buffer)
    items, total = await _sample(admin, search, stats)
    scale = 1 if len(items) == total else total / SAMPLE

    def bars(field: str) -> list[dict[str, Any]]:
        return histogram({"all": Counter(getattr(item, field) for item in items)}, scale)

    result = {"total": total, "sampled": len(items)}
    if stats.config.kind == "task":
        return result | {"size": bars("size"), "uses": bars("uses")}
    unrewarded = sum(item.reward is None or not math.isfinite(item.reward) for item in items)
    dropped = search.filters.get("state") == "dropped"
    lines = reward_lines([item for item in items if item.ends_run and (dropped or counts(item))])
    return result | {"reward": lines, "unrewarded": unrewarded, "tokens": bars("tokens")}


async def count_unrewarded(admin: Browser, search: Search) -> int:
    """Those without a finite reward are often too few for a sample to tell how many."""
    stats = await admin.stats(search.buffer)
    search = _apart_from_evaluations(search, stats).narrowed(position_max=stats.written)
    finite = search.narrowed(reward_min=-sys.float_info.max, reward_max=sys.float_info.max)
    return max(await admin.count_matches(search) - await admin.count_matches(finite), 0)


async def staleness_chart(admin: Browser, search: Search) -> dict[str, Any]:
    """How many model versions the unconsumed experiences are behind the newest, by state.

    These are counted in full, because a long run's few unread items would vanish in a sample.
    """
    stats = await admin.stats(search.buffer)
    search = _apart_from_evaluations(search, stats)
    states = [one for one in _UNREAD if getattr(stats, one) and search.filters.get("state", one) == one]
    versions: dict[str, Counter[int]] = {}

    async def progress(share: float) -> None:
        await search.progress((len(versions) + share) / len(states))

    for state in states:
        versions[state] = await admin.count_versions(replace(search.narrowed(state=state), progress=progress))
    newest = max([stats.newest_model_version or 0, *itertools.chain(*versions.values())])
    ages = {
        state: {newest - version: count for version, count in one.items()} for state, one in versions.items()
    }
    total = sum(one.total() for one in versions.values())
    return {"total": total, "sampled": total, "newest": newest, "staleness": histogram(ages)}
