"""Serving a batch that has been recorded before: to another rank, after a restart, or in a replay."""

import enum
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_BATCH_ITEMS
from rollq.worker import messages
from rollq.worker.store import epochs
from rollq.worker.store.delivery import batches, consumers, progress
from rollq.worker.store.delivery.shares import Shares
from rollq.worker.store.ledger import Awaited, Ledger
from rollq.worker.store.model.entities import SEVERAL, Batch, Consumer
from rollq.worker.store.model.formats import Line
from rollq.worker.store.model.groups import WITHDRAWN

_TRAINED_FROM = batches.IN_ORDER.where(batches.FROM_NUMBER).limit(1)
_NEXT_TO_REPLAY = {
    False: _TRAINED_FROM.where(batches.IS_ACKNOWLEDGED),
    True: _TRAINED_FROM.where(batches.IS_ACKNOWLEDGED | (Batch.c.status == "undone")),
}


class Verdict(enum.Enum):
    END = "end"
    EARLIER_END = "earlier_end"
    """An end that was met before the job's latest start or restore."""
    UNFIT = "unfit"
    """The recorded batch does not fit this read. The client voids it and asks for the next number."""
    SKIP = "skip"
    """The number is void."""
    AGAIN = "again"
    """A step was taken; another attempt will get further."""
    ASK_STREAM = "ask_stream"
    """The answer depends on whether the publish stream is empty."""


@dataclass(frozen=True)
class Served:
    batch: Batch
    shares: Shares
    share: Sequence[Line]
    staleness: Sequence[int] = ()
    """For a batch that is new: by how many model versions each item trails the newest one written."""

    def __post_init__(self) -> None:
        progress.check_share(len(self.share))


class _RecentShares:
    """Every rank asks for the same batch, and dividing it anew for each would cost ranks times items."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shares: OrderedDict[tuple[Any, ...], tuple[Shares, int]] = OrderedDict()

    def get(self, ledger: Ledger, batch: Batch, ranks: int, lines: Sequence[Line] = ()) -> Shares:
        # The time tells apart the batches that one number has had before and after a rollback.
        key = batch.consumer_id, batch.number, batch.created_at, ranks
        if found := self._shares.get(key):
            return found[0]
        lines = lines or batches.lines_of(ledger, batch)
        shares = Shares.divide(lines, "episodes" if ledger.buffer.experiment else batch.unit, ranks)
        if ranks > 1:
            with self._lock:
                self._shares[key] = shares, len(lines)
                while (
                    len(self._shares) > 32 or sum(size for _, size in self._shares.values()) > MAX_BATCH_ITEMS
                ):
                    self._shares.popitem(last=False)
        return shares


shares_of = _RecentShares().get


def hand_over(ledger: Ledger, consumer: Consumer, batch: Batch, request: messages.Read) -> None:
    """Note that a real read has returned the batch to this rank."""
    alone = not batches.was_taken(consumer, batch) or batch.taker == request.dp_rank
    batch.taken_in, batch.taker = consumer.epoch, request.dp_rank if alone else SEVERAL
    counts = request.number >= consumer.read_at and request.version is not None and batch.unit == "groups"
    if counts and batch.version != request.version:
        batch.version = request.version
        ledger.wake(Awaited.ROOM if ledger.config.pace else Awaited.NOTHING)


def _had_by_others(consumer: Consumer, batch: Batch, rank: int) -> bool:
    """What another rank has had, this one must have too, or the two would train on different batches."""
    return batches.was_taken(consumer, batch) and batch.taker != rank


def serve(ledger: Ledger, consumer: Consumer, request: messages.Read) -> Served | Verdict:
    batch = batches.numbered(ledger, consumer, [request.number]).get(request.number)
    if batch is None and request.number < consumer.expired_below:
        raise InvalidInput(
            f"batch {request.number} of {ledger.label} has been acknowledged by another process with this "
            "consumer's name, and retention has deleted it since"
        )
    if batch is None or batch.status in ("void", "undone"):
        return Verdict.SKIP
    if batch.status == "end":
        return Verdict.END if batch.taken_in == consumer.epoch else Verdict.EARLIER_END
    shares, settled = (
        shares_of(ledger, batch, request.dp_size),
        _had_by_others(consumer, batch, request.dp_rank),
    )
    if not request.accept_unfit and (misfit := _misfit(ledger, batch, shares, request)):
        if not consumers.may_void(consumer, batch):
            raise consumers.already_trained(ledger, consumer, batch)
        if settled:
            raise InvalidInput(
                f"another rank has read batch {batch.number} of {ledger.label}, which {misfit}. "
                "All ranks must read with the same size, floor and model_version"
            )
        return Verdict.UNFIT
    if batch.discards != ledger.buffer.discards and not settled and consumers.may_void(consumer, batch):
        lines = [line for one in shares.of_rank for line in one]
        if len(intact := _intact(ledger, batch, lines)) == len(lines):
            batch.discards = ledger.buffer.discards
        elif not (intact and request.accept_unfit):
            return Verdict.UNFIT
    if not request.ahead:
        hand_over(ledger, consumer, batch, request)
    return Served(batch, shares, _intact(ledger, batch, shares.of_rank[request.dp_rank]))


def follow_others(ledger: Ledger, consumer: Consumer, request: messages.Read) -> Served | Verdict:
    """For a rank that has yet to go back with the others: what they had on the way there. Changes nothing."""
    batch = batches.numbered(ledger, consumer, [request.number]).get(request.number)
    if batch is None or (batch.status == "open" and batch.taker is None):
        raise InvalidInput(
            f"another rank of {consumer.name!r} has gone back to a checkpoint since this read began. "
            "Every rank must load the state"
        )
    if not batch.is_live:
        return Verdict.END if batch.status == "end" else Verdict.SKIP
    shares = shares_of(ledger, batch, request.dp_size)
    return Served(batch, shares, _intact(ledger, batch, shares.of_rank[request.dp_rank]))


def peek(ledger: Ledger, request: messages.Read) -> tuple[Served, list[int]] | None:
    """A rank's share, without the lock, if serving it would change nothing but its acknowledgements.

    Returns those that have yet to be recorded too.
    """
    consumer = epochs.consumer_of(ledger, request)
    found = batches.numbered(ledger, consumer, [request.number, *request.ack])
    batch = found.get(request.number)
    if request.nack or request.void or epochs.is_behind(consumer, request) or not consumer.active:
        return None
    if batch is None or not batch.is_live:
        return None
    if request.ahead:
        unchanged = batch.discards == ledger.buffer.discards
    else:
        unchanged = batches.was_taken(consumer, batch) and batch.taker == SEVERAL
    shares = shares_of(ledger, batch, request.dp_size)
    if not unchanged or _misfit(ledger, batch, shares, request):
        return None
    rank = request.dp_rank, request.dp_size
    owed = [
        one
        for one in request.ack
        if one in found and batches.owes_acknowledgement(consumer, found[one], *rank)
    ]
    return Served(batch, shares, _intact(ledger, batch, shares.of_rank[request.dp_rank])), owed


def _intact(ledger: Ledger, batch: Batch, lines: Sequence[Line]) -> Sequence[Line]:
    if batch.discards == ledger.buffer.discards:
        return lines
    stored = batches.items_of(ledger, lines)
    return [
        one
        for one in lines
        if (item := stored.get(one.position)) and item.member.drop_reason not in WITHDRAWN
    ]


def _misfit(ledger: Ledger, batch: Batch, shares: Shares, request: messages.Read) -> str | None:
    """How the batch differs from what this read asks for."""
    if (batch.unit, batch.size) != (request.unit, request.size) and ledger.buffer.experiment is None:
        return f"has {batch.size} {batch.unit}, not {request.size} {request.unit}"
    if ledger.reader is None and batch.unit != "tokens" and request.drop_last and shares.units < request.size:
        return f"is short, with {shares.units} {batch.unit}"
    floor = request.floor
    if ledger.config.pace and request.version is not None and not request.ahead:
        oldest = request.version - ledger.config.pace.max_staleness
        floor = oldest if floor is None else max(floor, oldest)
    if floor is not None and shares.lowest_version < floor:
        return f"has model version {shares.lowest_version}, below the floor {floor}"
    return None


def replay(ledger: Ledger, request: messages.Replay) -> Served | None:
    """The first batch from a number on that a named consumer has acknowledged, as it was served."""
    if (consumer := consumers.named(ledger, request.name)) is None:
        raise InvalidInput(f"{ledger.label} has no consumer named {request.name!r}")
    if request.number < consumer.expired_below:
        raise InvalidInput(
            f"retention has deleted items of {ledger.label} that {request.name!r} had in batch "
            f"{consumer.expired_below - 1}; replay from start={consumer.expired_below}"
        )
    for batch in batches.numbered(ledger, consumer, [request.number] * request.exactly).values():
        if batch.status == "undone" and not request.undone:
            raise InvalidInput(
                f"batch {batch.number} of {request.name!r} was trained on, and then undone after a restore. "
                "To get such batches too, pass undone=True"
            )
    for batch in ledger.batches.load(
        _NEXT_TO_REPLAY[request.undone], consumer=consumer.id, number=request.number
    ):
        shares = shares_of(ledger, batch, request.dp_size)
        return Served(batch, shares, shares.of_rank[request.dp_rank])
    return None
