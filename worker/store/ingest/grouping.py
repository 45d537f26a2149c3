"""Making groups of the items of a write."""

from collections.abc import Iterator, Sequence

from rollq.items.records import piece_count
from rollq.worker.store.admission import holds, slots
from rollq.worker.store.admission.holds import GroupKey
from rollq.worker.store.fields import late_fields, rewards
from rollq.worker.store.ingest.staging import Part
from rollq.worker.store.ledger import Awaited, Ledger, Memo
from rollq.worker.store.model.formats import Arrival
from rollq.worker.store.model.groups import Group, Hold, Member, Record


def append(ledger: Ledger, part: Part, rows: Sequence[Arrival]) -> None:
    buffer = ledger.buffer
    groups = _written_groups(ledger, part.upload, rows)
    size = sum([row.stored for row in rows])
    buffer.bytes += size
    buffer.bytes_written += size
    buffer.written += len(rows)
    buffer.written_at, buffer.group_items = ledger.now, len(groups[-1].members)
    buffer.unversioned += sum([row.model_version is None for row in rows])
    if part.slot is not None and ledger.recall([Memo.CANCELLED_SLOT.of(part.slot)]):
        for group in groups:
            for member in group.members:
                member.drop_reason = "discarded"
    else:
        newest = max([member.newest for group in groups for member in group.members])
        buffer.newest_version = (
            newest if buffer.newest_version is None else max(newest, buffer.newest_version)
        )
        if part.episodes:
            groups = [part.episodes.join(ledger, *groups)]
        elif ledger.config.group_size is not None:
            groups = _assemble(ledger, groups, ledger.config.group_size)
    first = buffer.written - len(rows) + 1
    if "reward" in ledger.config.required and not part.episodes:
        rewards.hand_out(ledger, groups, first)
    holds.review(ledger, groups, new=True)
    for group in groups:
        if group.id >= first:
            ledger.groups.add(group)
    if part.episodes:
        part.episodes.settle(ledger)
    elif part.slot is not None:
        slots.fill(ledger, part.slot, groups)


def _written_groups(ledger: Ledger, upload: str, rows: Sequence[Arrival]) -> list[Group]:
    """The items by source and tid. One without a task is a group by itself."""
    experiences, weighted, now = ledger.config.kind == "experience", ledger.config.weighted, ledger.now
    start, piece = ledger.buffer.written + 1, 0
    groups: list[Group] = []
    by_key: dict[GroupKey, Group] = {}
    opened: dict[int, tuple[Group, int]] = {}
    for index, row in enumerate(rows):
        position, fields = start + index, None if row.fields is None else "\n".join(row.fields)
        if row.opener is None:
            key = row.group_key
            if not row.task or (group := by_key.get(key)) is None:
                group = by_key[key] = Group(position, row.source, row.task, key[1] * experiences, [], [], now)
                groups.append(group)
            record = Record(position, start, now, upload, piece, row.stored, fields, 0, row.layout, row.place)
            _, number = opened[index] = group, len(group.records)
            group.records.append(record)
            piece += piece_count(row.stored)
        else:
            group, number = opened[row.opener]
            record = group.records[number]
        version = row.model_version or 0
        newest = version if row.newest_version is None else max(row.newest_version, version)
        score = (1.0 if weighted else float(version)) if row.priority is None else row.priority
        group.members.append(
            Member(
                *(position, number, record.members, row.size, row.tokens, version, newest),
                *(row.run, row.step, row.suffix, None if fields == record.fields else fields),
                late_fields.score_for(ledger, score) if weighted else score,
                row.reward,
            )
        )
        record.members += 1
    return groups


def _assemble(ledger: Ledger, written: Sequence[Group], size: int) -> list[Group]:
    waiting, groups = holds.open_groups(ledger, [(one.source, one.tid) for one in written]), []
    for arrival in written:
        groups += (joined := list(_add_runs(waiting.get((arrival.source, arrival.tid)), arrival, size)))
        for record in arrival.records if len(joined) > 1 else ():
            if len(ids := [one.id for one in joined if any(own is record for own in one.records)]) > 1:
                record.groups = tuple(ids)
    # Writes that wait for room may add to the groups that are open now.
    ledger.wake(Awaited.ANYTHING if ledger.config.max_held or ledger.config.capacity else Awaited.NOTHING)
    return groups


def _add_runs(group: Group | None, arrival: Group, size: int) -> Iterator[Group]:
    """Add each run to the open group of its task. One that arrives twice is dropped, in its own group."""
    present, joining, repeated = holds.runs_of(group) if group else set(), set[int](), set[int]()
    for run in dict.fromkeys(member.run for member in arrival.members):
        (repeated if run in present else joining).add(run)
        if len(present) + len(joining) == size:
            yield join(group, arrival, joining, Hold.NONE)
            group, present, joining = None, set(), set()
    if joining:
        yield join(group, arrival, joining, Hold.ASSEMBLING)
    if repeated:
        dropped = join(None, arrival, repeated, Hold.NONE)
        for member in dropped.members:
            member.drop_reason = "repeated_run"
        yield dropped


def join(group: Group | None, arrival: Group, runs: set[int], hold: int) -> Group:
    """Move some runs of a write into a group, or into a new one, with the records that they are in."""
    members = [member for member in arrival.members if member.run in runs]
    if group is None:
        group = Group(members[0].position, arrival.source, arrival.task, arrival.tid, [], [], arrival.since)
    numbers: dict[int, int] = {}
    for member in members:
        if member.record not in numbers:
            numbers[member.record] = len(group.records)
            group.records.append(arrival.records[member.record])
        member.record = numbers[member.record]
    group.members += members
    group.hold = hold
    return group
