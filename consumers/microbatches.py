"""Cutting a rank's share of a batch into packed batches that fit a budget of tokens."""

import bisect
import dataclasses
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

from rollq.consumers.collation import PackedBatch, any_routing, check_names, collate, pack_rows
from rollq.consumers.collation_members import members_of
from rollq.core.checks import check_int
from rollq.core.errors import InvalidInput
from rollq.items.experience import Experience
from rollq.items.fields import PER_TOKEN

# A loss shifts by one token, and one of nothing would be NaN.
_IDLE_TOKENS = 2


def microbatches(
    share: Sequence[Experience],
    max_tokens: int,
    *,
    lengths: Iterable[Sequence[int]],
    per_token: Iterable[str] = (),
) -> list[PackedBatch]:
    """Pack `share` into as many batches as every other rank gets, so that their collectives match.

    `lengths` has, for every rank and so for this one too, the length of each sequence of its share. A
    sequence over `max_tokens` comes alone, and a rank that runs short gets batches that train nothing.
    `group_ids` count across the share.
    """
    max_tokens = check_int(max_tokens, "max_tokens", 1)
    count = max((len(_bins(theirs, max_tokens)) for theirs in lengths), default=0)
    per_token = check_names(per_token)
    if not share:
        return [_idle(_placeholder(per_token)) for _ in range(count)]
    items = members_of(share)
    if items[0].is_pair:
        raise InvalidInput(f"{items[0]} is a preference pair, and microbatches take only rollouts")
    bins = _bins([item.spans[0].length for item in items], max_tokens)
    if len(bins) > count:
        raise InvalidInput("lengths lacks this rank's share, so the ranks would not get equally many batches")
    # The share is collated once, in the order of the bins, and each batch is a view of that.
    whole = pack_rows(share, items, [[index] for bin_ in bins for index in bin_], per_token)
    edges, offsets = [0, *accumulate(map(len, bins))], whole.cu_seqlens.tolist()
    cut = [_part(whole, first, offsets[first : end + 1]) for first, end in pairwise(edges)]
    return cut + [_idle(whole) for _ in range(count - len(cut))]


def _bins(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """The longest first, each into the fullest bin that has room. The count does not depend on the order."""
    bins: list[list[int]] = []
    room: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(room, (lengths[index], 0))
        if place < len(room):
            free, number = room.pop(place)
        else:
            free, number = max_tokens, len(bins)
            bins.append([])
        bins[number].append(index)
        bisect.insort(room, (free - lengths[index], number))
    return bins


def _part(whole: PackedBatch, first: int, offsets: list[int]) -> PackedBatch:
    """Its sequences from `first` on, which lie between these offsets."""
    tokens, sequences = slice(offsets[0], offsets[-1]), slice(first, first + len(offsets) - 1)
    return whole._map(
        itemgetter(tokens),
        itemgetter(sequences),
        cu_seqlens=whole.cu_seqlens.new_tensor([offset - offsets[0] for offset in offsets]),
        max_seqlen=max(end - start for start, end in pairwise(offsets)),
    )


def _idle(like: PackedBatch) -> PackedBatch:
    """One short sequence with the same fields, of which no token is in the loss."""
    blank = like._map(
        lambda values: values.new_zeros(_IDLE_TOKENS, *values.shape[1:]),
        lambda values: values.new_zeros(1, *values.shape[1:]),
    )
    for routing in (blank.routed_experts, blank.fields.get("routed_experts")):
        if routing is not None:
            routing[:] = any_routing(routing)
    return dataclasses.replace(
        blank,
        position_ids=like.position_ids.new_tensor(range(_IDLE_TOKENS)),
        cu_seqlens=like.cu_seqlens.new_tensor([0, _IDLE_TOKENS]),
        max_seqlen=_IDLE_TOKENS,
        _multi_modal=False,
    )


def _placeholder(per_token: list[str]) -> PackedBatch:
    """An empty share shows no fields, so this has those that a loss may read."""
    zeros: dict[str, Any] = {"tokens": [0, 0], "reward": 0.0} | {name: [0.0] for name in PER_TOKEN}
    packed = collate([Experience(**zeros)], packed=True)
    return dataclasses.replace(packed, fields=dict.fromkeys(per_token, packed.action_mask.float()))
