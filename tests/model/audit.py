"""Whether the figures that the store keeps beside its rows are those that the rows give."""

from collections import Counter, defaultdict

from rollq.worker.store.delivery import batches
from rollq.worker.store.model.entities import Batch, Slot
from rollq.worker.store.model.groups import Floor, Group, Lane
from tests.model.reference.rules import same


def audit(main):
    """Returns the positions that each reader holds back."""
    same(main.buffer.slots, len(main.slots.load(Slot.own)), "the count of slots is that of their rows")
    held = {}
    for ledger in (main, *main.readers()):
        groups = ledger.groups.load(Group.own)
        members = [member for group in groups for member in group.members]
        _check_counts(ledger.buffer, members)
        _check_cells(ledger, groups)
        _check_batches(ledger, members)
        held[ledger.reader and ledger.reader.name] = {
            one.position for one in members if one.lane == Lane.HELD
        }
    return held


def _check_counts(buffer, members):
    states, lanes = Counter(one.state for one in members), Counter(one.lane for one in members)
    same(
        (buffer.in_flight, buffer.ready, buffer.held, buffer.readable, buffer.suspended),
        (
            *(states["in_flight"], states["ready"], states["held"], lanes[Lane.QUEUE]),
            sum(one.lane == Lane.SUSPENDED and not one.flights for one in members),
        ),
        "the counts are those of the rows",
    )
    same(buffer.written - buffer.deleted, len(members), "what was written and not deleted has a row")
    same(sum(buffer.notes.drops.values()), buffer.dropped, "each drop has a reason")


def _check_cells(ledger, groups):
    kept, derived = defaultdict(Counter), defaultdict(Counter)
    for cell in ledger.cells(Floor()):
        kept[cell[:3]].update(cell.supply._asdict())
    for group in groups:
        whole = derived[group.oldest, group.oldest, group.source]
        whole["held_groups"] += group.lane == Lane.HELD and group.planned
        whole["groups"] += group.lane == Lane.QUEUE
        weights = [one.score * ledger.config.weighted for one in group.members if one.lane <= Lane.SUSPENDED]
        whole["group_weight"] += sum(weights) / len(weights) if group.lane == Lane.QUEUE else 0
        for one in group.members:
            if one.lane == Lane.QUEUE:
                cell = derived[one.version, group.oldest, group.source]
                cell.update(items=1, idle=not one.flights, unread=not one.uses, tokens=one.tokens)
                cell["weight"] += one.score * ledger.config.weighted
    same(_figures(kept), _figures(derived), "the cells are those of the rows")


def _figures(cells):
    rounded = {(*key, name): round(value, 6) for key, cell in cells.items() for name, value in cell.items()}
    return {key: value for key, value in rounded.items() if value}


def _check_batches(ledger, members):
    flights, pins = Counter(), Counter()
    for batch in ledger.batches.load(Batch.own):
        for line in batches.lines_of(ledger, batch) if batch.is_live else ():
            flights[line.position] += batch.status == "open"
            pins[line.position] += batch.pinned
    same(
        [(one.position, one.flights, one.pins) for one in members],
        [(one.position, flights[one.position], pins[one.position]) for one in members],
        "an item knows how many batches hold it",
    )
