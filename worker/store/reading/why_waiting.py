"""Why a read is waiting, in words."""

from collections import Counter
from collections.abc import Iterator

from sqlalchemy import func, select

from rollq.core.limits import MIN_INT
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.model import cells
from rollq.worker.store.model.entities import ConsumerRecord, Floor, Hold, Item
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.schema import writers
from rollq.worker.store.reading import reads
from rollq.worker.store.reading.selection import Selection
from rollq.worker.store.writing import groups, pace, slots

OPEN_WRITERS = select(func.count()).where(writers.c.buffer_id == BUFFER)
_NAMED = 3


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def explain(ledger: Ledger, consumer: ConsumerRecord) -> str:
    plan, floor = reads.plan_of(ledger), MIN_INT if consumer.floor is None else consumer.floor
    want = reads.want_of(ledger, plan, consumer.unit or "items", consumer.wanted, floor, consumer.version)
    selection = Selection(ledger, want)
    facts = list(_supply(ledger, selection))
    if plan is not None and consumer.version is not None:
        facts += _pace(ledger, plan, selection, consumer.version)
    if ledger.buffer.waiting:
        facts.append(f"{ledger.buffer.waiting} held ({_held_groups(ledger)})")
    if ledger.reader and ledger.config.group_size and ledger.main.buffer.waiting:
        facts.append("groups come once they have all their runs")
    if reads.others_hold_batches(ledger, consumer):
        facts.append("other consumers hold items that may come back")
    return ", ".join([*facts, *_writers(ledger.main)])


def _supply(ledger: Ledger, selection: Selection) -> Iterator[str]:
    """What there is, in the unit that the read counts in."""
    want, buffer = selection.want, ledger.buffer
    noun = want.unit.removesuffix("s")
    resting, _ = selection.resting()
    ready = selection.count(selection.supply)
    if want.unit == "items":
        yield f"wanted {want.size}, {ready - resting} ready"
    else:
        yield f"wanted {_count(want.size, noun)}, {ready} ready"
    for source, (has, needs) in list(selection.short_sources().items())[:_NAMED]:
        yield f"{source} has {has} of its {needs}"
    if want.floor > MIN_INT and buffer.readable > selection.supply.items:
        everything = cells.total(ledger.supply(Floor()).values())
        if want.by_group:
            below = f"{_count(everything.groups - selection.supply.groups, 'group')} below model version"
            yield f"{below} {want.floor} (a group is as stale as its oldest member)"
        else:
            yield f"{everything.items - selection.supply.items} below model version {want.floor}"
        if (unversioned := ledger.main.buffer.unversioned) and want.floor > 0:
            yield f"{unversioned} were written with no info['model_version'], which counts as 0"
    if resting:
        yield f"{_count(resting, 'item') if want.by_group else resting} resting for reuse_cooldown"
    if buffer.suspended:
        yield f"{buffer.suspended} suspended by a priority of 0"


def _pace(ledger: Ledger, plan: pace.Plan, selection: Selection, version: int) -> Iterator[str]:
    breach = plan.stragglers(version, selection.turns()) if plan.pace.stragglers == "wait" else None
    awaited = [
        slot
        for slot in slots.every(ledger)
        if slot.counts and slot.version >= selection.want.floor
        if breach is None or (breach.source in (None, slot.source) and slot.version <= breach.version)
    ]
    if short := selection.short_sources().keys() if breach is None else ():
        awaited = [slot for slot in awaited if slot.source in short]
    for (at, source), count in sorted(Counter((slot.version, slot.source) for slot in awaited).items())[
        :_NAMED
    ]:
        since = min(slot.created_at for slot in awaited if (slot.version, slot.source) == (at, source))
        whose = f" of {source}" if source else ""
        yield (
            f"waiting for {_count(count, 'slot')}{whose} at version {at}, "
            f"the oldest open for {ledger.now - since:.0f} s"
        )
    if breach is not None and not awaited:
        yield f"waiting for held groups up to version {breach.version}, which would otherwise go stale"
    if (count := plan.read_at(version)) + selection.want.size > (planned := plan.pace.groups_per_version):
        yield f"{count} of groups_per_version={planned} have been read for version {version}"


def _writers(main: Ledger) -> Iterator[str]:
    [open_writers], explorers = main.column(OPEN_WRITERS), slots.count_explorers(main)
    if main.buffer.closed:
        yield "every writer has released it"
        if main.buffer.slots:
            yield f"{_count(main.buffer.slots, 'slot')} still open"
    else:
        if explorers:
            yield f"{_count(explorers, 'explorer')} active"
        if open_writers or not explorers:
            yield f"{_count(open_writers, 'writer')} open"
    if main.buffer.written_at is None:
        yield "nothing written yet"
    else:
        yield f"last write {max(main.now - main.buffer.written_at, 0):.0f} s ago"


def _held_groups(ledger: Ledger) -> str:
    oldest = list(dict.fromkeys(item.group_id for item in ledger.load(groups.OLDEST_HELD, limit=500)))
    named = [_held_group(ledger, members) for members in ledger.groups(oldest[:_NAMED]).values()]
    return "; ".join(named + ["and more"] * (len(oldest) > _NAMED))


def _held_group(ledger: Ledger, members: list[Item]) -> str:
    live = [item for item in members if item.drop_reason is None] or members
    first = live[0]
    tid = first.tid or (first.task and first.uid[: first.uid.find(f"/{first.task}/")] + f"/{first.task}")
    name = (f"group {tid!r}" if tid else f"experience {first.uid!r}") + (
        f" of {first.source}" * bool(first.source)
    )
    if first.hold == Hold.ASSEMBLING:
        return f"{name} has {len({item.rid for item in live})} of {ledger.config.group_size} runs"
    missing = Counter(field for item in live for field in groups.lacking(ledger, item))
    return f"{name} awaits " + " and ".join(
        _count(count, "reward") if field == "reward" else f"{field} for {count}"
        for field, count in missing.items()
    )
