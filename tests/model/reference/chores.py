"""What the worker does unasked. The reference sees what was evicted or deleted, and checks that."""

from tests.model.reference.rules import check


def evict(buffer, evicted, *, must):
    """Whole groups, least worth first, while the buffer is over its capacity and no read waits."""
    main, capacity = buffer.main, buffer.config.get("capacity")
    if buffer.config.get("when_full") != "evict" or buffer.read_is_waiting:
        return
    by_priority = main.order == "priority" and not main.weighted

    def worth(item):
        return item.priority - 2 * len(main.standings[item].uses) if by_priority else item.position

    while len(items := buffer.taking_capacity()) > capacity and len({item.group for item in items}) > 1:
        doomed = list(filter(main.is_usable, min(items, key=worth).group.members))
        if not (must or doomed[0].position in evicted):
            return
        for item in doomed:
            main.standings[item].dropped = True


def end_waits(buffer):
    timeout = buffer.config["hold_timeout"]
    for key, slot in list(buffer.slots.items()):
        if slot.lease_until < buffer.now or slot.created_at + timeout <= buffer.now:
            del buffer.slots[key]
    for reader in buffer.readers.values():
        if reader.held() and buffer.is_full:
            buffer.full_at = buffer.now
        overdue = [item for item in reader.held() if buffer.held_for(item) >= timeout]
        for group in dict.fromkeys(item.group for item in overdue):
            buffer.stop_waiting(reader, group, reader.requires)


def apply_retention(buffer, stored):
    """Adopt the deletions, given the positions that are still stored."""
    readers = buffer.readers.values()
    states = {reader: reader.states() for reader in readers}
    wanted, in_flight = set(), set()
    for reader in readers:
        in_flight |= {item for item, state in states[reader].items() if state == "in_flight"}
        if reader.retains:
            wanted |= reader.needed() | {
                i for i, state in states[reader].items() if state in ("ready", "held")
            }
    age = buffer.config.get("retention_seconds")
    due = {item for item in buffer.items if age is not None and item.written_at + age <= buffer.now}

    # A reader that retention waits for holds back everything from the first item that it still needs.
    first_needed = [
        item.position
        for reader in readers
        if reader is not buffer.main and reader.retains
        for item in reader.needed() | {*reader.held(), *reader.readable(reader.floors[0], reader.by_group)}
    ]
    horizon = min(first_needed, default=len(buffer.items) + 1)
    for item in buffer.stored():
        if item.position in stored:
            free = all(
                one.deleted or (one in due and one not in wanted | in_flight and one.position < horizon)
                for one in item.group.members
            )
            check(not free, "retention deletes what nobody needs", item)
            continue
        with_group = any(one in due for one in item.group.members)
        check(with_group and item not in wanted | in_flight, "retention spares what may be needed", item)
    gone = [item for item in buffer.stored() if item.position not in stored]
    for reader in readers:
        missed = {item.group for item in gone if states[reader].get(item) in ("ready", "held")}
        for item in filter(reader.is_usable, (item for group in missed for item in group.members)):
            reader.standings[item].dropped = True
        # The rest of a stale group goes too, or a lower floor would get it alone.
        thinned = {item.group for item in gone if states[reader].get(item) == "stale"} - missed
        for group in thinned if reader is not buffer.main else ():
            rest = [item for item in filter(reader.is_usable, group.members) if item not in gone]
            if not any(reader.is_fresh(item, reader.floors[0], reader.by_group) for item in rest):
                for item in rest:
                    reader.standings[item].dropped = True
        for item, state in reader.states().items():
            if item in gone:
                reader.standings[item].deleted_as = state
    for item in gone:
        item.deleted = True
