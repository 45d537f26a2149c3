"""An experiment's own way through a task buffer, which it reads without its lock and never changes."""

from sqlalchemy import func, select
from xxhash import xxh3_64_intdigest

from rollq.core.errors import InvalidInput, UnknownBuffer
from rollq.core.experiment_config import ExperimentConfig
from rollq.core.packing import pack
from rollq.core.shuffling import shuffled
from rollq.worker.store.db.statements import BUFFER, Transaction
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.model.experiment import Pass, Way
from rollq.worker.store.model.groups import WITHDRAWN, Group

_FIRST = select(func.min(Group.c.id)).where(Group.c.buffer_id == BUFFER)


def open_buffer(transaction: Transaction, name: str) -> Ledger:
    try:
        ledger = Ledger.open(transaction, name, lock=False)
    except UnknownBuffer:
        raise UnknownBuffer(
            f"there is no task buffer {name!r}; make it with `rollq load --kind task`, or check the name"
        ) from None
    if ledger.config.kind != "task":
        raise InvalidInput(f"{ledger.label} holds experiences, not tasks")
    return ledger


def begin(transaction: Transaction, name: str, seed: int | None) -> Pass:
    tasks = open_buffer(transaction, name)
    written = tasks.buffer.written
    low = tasks.column(_FIRST)[0] or written + 1
    return Pass(tasks.buffer.id, low, written + 1 - low, seed)


def take(transaction: Transaction, way: Pass) -> int | None:
    """The position of the next task that is stored and not discarded. It looks at a step's worth."""
    stop, count = min(way.visited + STEP, way.size), 1
    while way.visited < stop:
        indexes = range(way.visited, min(way.visited + count, stop))
        positions = [way.low + shuffled(at, way.size, way.seed) for at in indexes]
        # Each task is a group by itself, whose id is its position.
        found = map(Group.read, transaction.all(Group.by_key, buffer=way.buffer_id, keys=positions))
        stored = {group.id for group in found if group.members[0].drop_reason not in WITHDRAWN}
        for position in positions:
            way.visited += 1
            if position in stored:
                way.dealt += 1
                return position
        count *= 16
    return None


def next_of(transaction: Transaction, config: ExperimentConfig, source: str, way: Way) -> int | None:
    """A source's next task, which is in `way.current` and `way.epoch`. None if it has none for now."""
    if config.epochs is not None and way.epoch >= config.epochs:
        return None
    old = way.current
    if old is not None and (position := take(transaction, old)) is not None:
        return position
    seed = config.seed
    epoch = way.epoch + (old is not None and old.is_over and old.dealt > 0)
    if epoch == config.epochs:
        return None
    try:
        new = begin(
            transaction,
            config.tasks[source],
            None if seed is None else xxh3_64_intdigest(pack([seed, source, epoch])) >> 1,
        )
    except (UnknownBuffer, InvalidInput):
        # It has been deleted since the experiment was declared, and may be loaded again.
        return None
    if old is not None and old.buffer_id == new.buffer_id:
        nothing_new = not old.dealt and old.low + old.size == new.low + new.size
        if nothing_new or not old.is_over:
            return None
    way.epoch, way.current = epoch, new
    return take(transaction, new)
