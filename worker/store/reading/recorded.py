"""Serving a batch that has been recorded before: to another rank, after a restart, or in a replay."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from rollq.core.errors import InvalidInput
from rollq.worker import messages
from rollq.worker.store.model.entities import WITHDRAWN, ConsumerRecord
from rollq.worker.store.model.formats import Line, Ranks
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.reading import batches, checkpoints, consumers, progress
from rollq.worker.store.reading.batches import BatchRecord
from rollq.worker.store.reading.shares import Shares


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
    buffer_id: int
    number: int
    share: Sequence[Line]
    lowest_version: int
    tokens: int
    staleness: Sequence[int] = ()
    """For a batch that is new: by how many model versions each item trails the newest one written."""


def served(ledger: Ledger, batch: BatchRecord, shares: Shares, share: Sequence[Line]) -> Served:
    progress.check_share(len(share))
    return Served(ledger.main.buffer.id, batch.number, share, shares.lowest_version, shares.tokens)


def hand_over(consumer: ConsumerRecord, batch: BatchRecord, request: messages.Read) -> None:
    """Note that a real read has returned the batch to this rank."""
    takers = Ranks.read(batch.takers if batch.life == consumer.life else "", request.dp_size)
    batch.takers, batch.life = str(takers.plus([request.dp_rank])), consumer.life
    if request.number >= consumer.read_at and request.version is not None and batch.unit == "groups":
        batch.version = request.version
    if batch.number >= consumer.rewound_to:
        consumer.rewound_to = 0


def serve(ledger: Ledger, consumer: ConsumerRecord, request: messages.Read) -> Served | Verdict:
    found = batches.numbered(ledger, consumer, [request.number])
    if not found and request.number < consumer.expired_below:
        raise InvalidInput(
            f"batch {request.number} of {ledger.label} has been acknowledged by another process with this "
            "consumer's name, and retention has deleted it since"
        )
    if not found or found[0].status == "void":
        return Verdict.SKIP
    [batch] = found
    if batch.status == "end":
        return Verdict.END if batch.life == consumer.life else Verdict.EARLIER_END
    shares = batches.shares_of(ledger, batch, request.dp_size)
    # What another rank has had, this one must have too, or the two would train on different batches.
    others = Ranks.read(batch.takers, request.dp_size).bits & ~(1 << request.dp_rank)
    settled = bool(others) and batch.life == consumer.life
    if not request.accept_unfit and (misfit := _misfit(ledger, batch, shares, request)):
        if not consumers.may_void(consumer, batch):
            raise consumers.already_trained(ledger, consumer, batch)
        if settled and consumer.launch:
            raise InvalidInput(
                f"another rank has read batch {batch.number} of {ledger.label}, which {misfit}. "
                "All ranks must read with the same size, floor and model_version"
            )
        return Verdict.UNFIT

    share, before = shares.of_rank[request.dp_rank], (batch.discards, batch.takers, batch.version, batch.life)
    if batch.discards != ledger.buffer.discards:
        if not settled and consumers.may_void(consumer, batch):
            lines = [line for one in shares.of_rank for line in one]
            if len(intact := _intact(ledger, lines)) == len(lines):
                batch.discards = ledger.buffer.discards
            elif not (intact and request.accept_unfit):
                return Verdict.UNFIT
        share = _intact(ledger, share)
    if not request.ahead:
        hand_over(consumer, batch, request)
        ledger.wake |= batch.version != before[2]
    if (batch.discards, batch.takers, batch.version, batch.life) != before:
        batches.save(ledger, [batch])
    return served(ledger, batch, shares, share)


def _intact(ledger: Ledger, lines: Sequence[Line]) -> list[Line]:
    stored = ledger.at(line.position for line in lines)
    return [one for one in lines if (item := stored.get(one.position)) and item.drop_reason not in WITHDRAWN]


def _misfit(ledger: Ledger, batch: BatchRecord, shares: Shares, request: messages.Read) -> str | None:
    """How the batch differs from what this read asks for."""
    if (batch.unit, batch.size) != (request.unit, request.size):
        return f"has {batch.size} {batch.unit}, not {request.size} {request.unit}"
    must_be_even = ledger.reader is None and batch.unit != "tokens"
    if must_be_even and shares.units < request.size and (request.drop_last or shares.units % request.dp_size):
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
    for batch in batches.load(
        ledger, consumer, checkpoints.ACKNOWLEDGED_FROM, number=request.number, limit=1
    ):
        shares = batches.shares_of(ledger, batch, request.dp_size)
        return served(ledger, batch, shares, shares.of_rank[request.dp_rank])
    return None
