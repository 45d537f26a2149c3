"""What the worker does unasked. The reference sees what was evicted or deleted, and checks that."""

from tests.model.reference.rules import check, same


def evict(buffer, evicted, *, must):
    """Whole groups, least worth first, while the buffer is over its capacity. A read that waits is spared."""
    main, capacity = buffer.main, buffer.config.get("capacity")
    if buffer.config.get("when_full") != "evict":
        return
    if buffer.waiting_reads():
        before = [len(read.choose()[0]) for read in buffer.waiting_reads()]
        for group in {item.group for item in buffer.taking_capacity() if item.position in evicted}:
            check(buffer.config.get("mix"), "nothing is evicted while a read waits for any source")
            _drop(main, group)
        same(
            [len(read.choose()[0]) for read in buffer.waiting_reads()],
            before,
            "eviction spares a read's items",
        )
        return

    def worth(item):
        if main.order != "priority" or main.weighted:
            return item.group.members[0].position
        usable = filter(main.is_usable, item.group.members)
        return max(one.priority - 2 * len(main.standings[one].uses) for one in usable)

    while len(items := buffer.taking_capacity()) > capacity and len({item.group for item in items}) > 1:
        doomed = min(items, key=worth)
        if not (must or doomed.position in evicted):
            return
        _drop(main, doomed.group)


def _drop(reader, group):
    for item in filter(reader.is_usable, group.members):
        reader.standings[item].dropped = True


def end_waits(buffer, stored, held):
    """Adopt the timeouts, given the positions that each reader still holds back."""
    timeout = buffer.config["hold_timeout"]
    for key, slot in list(buffer.slots.items()):
        if slot.lease_until < buffer.now or slot.created_at + timeout <= buffer.now:
            buffer.free_slot(key, failed=True)
    for reader in buffer.readers.values():
        if reader.held() and buffer.is_at_capacity():
            buffer.maybe_full_at = buffer.now
            buffer.full_at = buffer.full_at if buffer.waiting_reads() else buffer.now
        for group in dict.fromkeys(item.group for item in reader.held()):
            item = next(filter(reader.is_usable, group.members))
            least, most = buffer.held_for(reader, item)
            if item.position in held[reader.name]:
                check(least < timeout, "a hold ends at its timeout", (reader.name, item, least))
            elif item.position in stored or reader is buffer.main or least >= timeout:
                check(most >= timeout, "only time counts in which what is missing could have come", item)
                buffer.stop_waiting(reader, group, on_fields=True)
        # What is served without all its members can fill the buffer too.
        if buffer.is_at_capacity():
            buffer.maybe_full_at = buffer.now


def apply_retention(buffer, stored):
    """Adopt the deletions, given the positions that are still stored."""
    readers = buffer.readers.values()
    states = {reader: reader.states() for reader in readers}
    needed = {reader: reader.needed() for reader in readers if reader.retains}
    for reader, items in needed.items():
        items |= {item for item, state in states[reader].items() if state in ("ready", "held")}
    kept = {item for reader in readers for item, state in states[reader].items() if state == "in_flight"}
    kept = kept.union(*needed.values())
    # A reader that retention waits for holds back everything from the first group that it still needs.
    first_needed = [one.group.members[0] for reader in needed if reader.name for one in needed[reader]]
    horizon = min((item.position for item in first_needed), default=len(buffer.items) + 1)

    age, gone, in_turn = buffer.config.get("retention_seconds"), [], True
    for group in dict.fromkeys(item.group for item in buffer.stored()):
        members = group.members
        due = age is not None and members[-1].written_at + age <= buffer.now
        free = due and kept.isdisjoint(members)
        check(len({item.position in stored for item in members}) == 1, "retention splits no group", members)
        if members[0].position in stored:
            check(not (free and in_turn and members[0].position < horizon), "retention deletes", members)
            in_turn &= due
        else:
            check(free, "retention spares what may be needed", members)
            gone += members
    for reader in readers:
        for group in {item.group for item in gone if states[reader].get(item) in ("ready", "held")}:
            _drop(reader, group)
        for item, state in reader.states().items():
            if item in gone:
                reader.standings[item].deleted_as = state
    for item in gone:
        item.deleted = True
