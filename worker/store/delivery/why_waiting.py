"""Why a read is waiting, in words."""

from collections import Counter
from collections.abc import Iterator

from rollq.core.limits import MIN_INT
from rollq.worker.store.admission import holds, slots, writers
from rollq.worker.store.delivery import consumers, reads, why_no_episodes
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.entities import Consumer
from rollq.worker.store.model.groups import Floor, Group, Hold
from rollq.worker.store.policies import paced
from rollq.worker.store.policies.selection import Selection

_NAMED = 3


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def explain(ledger: Ledger, consumer: Consumer) -> str:
    selection = Selection.of(ledger, consumer)
    facts = list(_supply(ledger, selection))
    if ledger.config.pace and consumer.version is not None:
        facts += _pace(ledger, selection, consumer.version)
    if ledger.buffer.experiment is not None:
        facts = [*why_no_episodes.explain(ledger, selection), *facts]
    facts += _misplaced_explorers(ledger, selection)
    if ledger.buffer.waiting:
        facts += _held(ledger)
    if ledger.reader and ledger.config.group_size and ledger.main.buffer.waiting:
        facts.append("groups come once they have all their runs")
    if reads.others_hold_batches(ledger, consumer):
        facts.append("other consumers hold items that may come back")
    if consumer.waiting and (drops := Counter(ledger.buffer.notes.drops) - Counter(consumer.drops)):
        reasons = " and ".join(f"{count} as {reason}" for reason, count in drops.most_common())
        facts.append(f"{counted(drops.total(), 'item')} dropped during the wait ({reasons})")
    return ", ".join([*facts, *_writers(ledger.main)])


def _supply(ledger: Ledger, selection: Selection) -> Iterator[str]:
    """What there is, in the unit that the read counts in."""
    want, buffer = selection.want, ledger.buffer
    (resting, _), ready = selection.resting, selection.count(selection.supply)
    if want.unit == "items":
        yield f"wanted {want.size}, {ready - resting} ready"
    else:
        yield f"wanted {counted(want.size, want.unit.removesuffix('s'))}, {ready} ready"
    for source, (has, needs) in list(selection.short_sources().items())[:_NAMED]:
        yield f"{source} has {has} of its {needs}"
    if want.floor > MIN_INT and buffer.readable > selection.supply.items:
        everything = ledger.supply(Floor())
        if want.by_group:
            below = f"{counted(everything.groups - selection.supply.groups, 'group')} below model version"
            yield f"{below} {want.floor} (a group is as stale as its oldest member)"
        else:
            yield f"{everything.items - selection.supply.items} below model version {want.floor}"
        if (unversioned := ledger.main.buffer.unversioned) and want.floor > 0:
            yield f"{unversioned} were written with no info['model_version'], which counts as 0"
    if resting:
        yield f"{counted(resting, 'item') if want.by_group else resting} resting for reuse_cooldown"
    if buffer.suspended:
        yield f"{buffer.suspended} suspended by a priority of 0"


def _pace(ledger: Ledger, selection: Selection, version: int) -> Iterator[str]:
    assert ledger.config.pace is not None
    up_to = selection.stragglers() if selection.may_fill() else None
    awaited = [slot for slot in slots.unfilled(ledger) if slot.version >= selection.want.floor]
    if up_to is not None:
        awaited = [slot for slot in awaited if slot.version <= up_to]
    elif short := selection.short_sources():
        awaited = [slot for slot in awaited if slot.source in short]
    for (at, source), count in sorted(Counter((slot.version, slot.source) for slot in awaited).items())[
        :_NAMED
    ]:
        since = min(slot.created_at for slot in awaited if (slot.version, slot.source) == (at, source))
        whose = f" of {source}" if source else ""
        yield (
            f"waiting for {counted(count, 'slot')}{whose} at version {at}, "
            f"the oldest open for {ledger.now - since:.0f} s"
        )
    if up_to is not None and not awaited:
        yield f"waiting for held groups up to version {up_to}, which would otherwise go stale"
    count, planned = (
        paced.recorded_since(ledger, version).get(version, 0),
        ledger.config.pace.groups_per_version,
    )
    if count + selection.want.size > planned and ledger.buffer.experiment is None:
        yield f"{count} of groups_per_version={planned} have been read for version {version}"


def _misplaced_explorers(ledger: Ledger, selection: Selection) -> Iterator[str]:
    """Explorers that take a task before they reserve can all end up with those of a source that is ahead."""
    refused = {
        name for name, at in ledger.buffer.notes.refused.items() if at > ledger.now - slots.REFUSED_LATELY
    }
    busy = refused | {slot.source for slot in slots.every(ledger)}
    short = selection.short_sources()
    if (ahead := sorted(refused - short.keys())) and (idle := [name for name in short if name not in busy]):
        yield (
            f"explorers wait for slots of {' and '.join(ahead[:_NAMED])} while none asks for "
            f"{' or '.join(idle[:_NAMED])} "
            "(give each source its own explorers, or reserve before taking a task)"
        )


def _writers(main: Ledger) -> Iterator[str]:
    open_writers, explorers = len(writers.open_writers(main)), writers.count_explorers(main)
    if main.buffer.closed:
        yield "every writer has released it"
        if main.buffer.slots:
            yield f"{counted(main.buffer.slots, 'slot')} still open"
    else:
        if explorers:
            yield f"{counted(explorers, 'explorer')} active"
        if main.buffer.experiment is None and (open_writers or not explorers):
            yield f"{counted(open_writers, 'writer')} open"
    if main.buffer.written_at is None:
        yield "nothing written yet"
    else:
        yield f"last write {max(main.now - main.buffer.written_at, 0):.0f} s ago"


def _held(ledger: Ledger) -> Iterator[str]:
    oldest = ledger.groups.load(holds.OLDEST_HELD, limit=_NAMED + 1)
    named = [_held_group(ledger, group) for group in oldest[:_NAMED]]
    yield f"{ledger.buffer.waiting} held ({'; '.join(named + ['and more'] * (len(oldest) > _NAMED))})"
    awaiting = [group for group in oldest if group.hold == Hold.AWAITING_FIELDS]
    if missing := {name for group in awaiting for _, name in holds.lacking(ledger, group)}:
        yield from _missing_setters(ledger, missing)


def _missing_setters(ledger: Ledger, missing: set[str]) -> Iterator[str]:
    others = [reader for reader in ledger.main.readers() if reader is not ledger]
    setters = [reader for reader in others if missing & reader.buffer.notes.sets.keys()]
    for reader in setters or others:
        if reader.reader and not any(one.active for one in reader.consumers.load(consumers.PRESENT)):
            yield f"the reader {reader.reader.name!r} has no consumer"
    if not others and (fields := missing - {"reward"}):
        yield f"no reader has joined that could set {' and '.join(sorted(fields))}"


def _held_group(ledger: Ledger, group: Group) -> str:
    name = f"group {group.tid!r}" if group.task else f"experience {group.uid(group.members[0])!r}"
    name += f" of {group.source}" * bool(group.source)
    if group.hold == Hold.ASSEMBLING:
        return f"{name} has {len({member.run for member in group.live})} of {ledger.config.group_size} runs"
    missing = Counter(field for _, field in holds.lacking(ledger, group))
    return f"{name} awaits " + " and ".join(
        counted(count, "reward") if field == "reward" else f"{field} for {count}"
        for field, count in missing.items()
    )
