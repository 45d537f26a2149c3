"""The verbs of producers and judges."""

from tests.model.reference.items import Group, Item, Standing
from tests.model.reference.pacing import Plan, Slot
from tests.model.reference.reading import choosing_for
from tests.model.reference.rules import LEASE, Refusal, check, same


class Producing:
    def waiting_reads(self):
        return [
            choosing_for(self, self.main, one.unit, one.size, one.floor)
            for one in self.main.consumers
            if one.waiting and one.unit
        ]

    def taking_capacity(self):
        return self.main.readable(self.main.floors[1], self.main.by_group)

    def is_at_capacity(self, promised=0):
        capacity = self.config.get("capacity") if self.config.get("when_full") != "evict" else None
        return capacity is not None and len(self.taking_capacity()) + promised >= capacity

    def is_crowded(self, promised=0):
        held = [item for item in self.main.held() if item.group.planned or item.group.assembled]
        return len(held) + promised >= self.config.get("max_held", float("inf"))

    def _has_room(self, source, slots=0):
        """For a new group, with so many `slots` open. None where either answer is right."""
        promised = slots * max(self.group_items, self.config.get("group_size", 0))
        if self.is_crowded(promised):
            return False
        if not self.is_at_capacity(promised):
            return True
        # Only a read that lacks this very source lifts the capacity.
        mix, reads = self.config.get("mix"), self.waiting_reads()
        if all(read.is_sure_to_fill() or (mix and read.count(source) >= read.size) for read in reads):
            return None if any(read.resting for read in reads) else False
        needed = any(not read.choose()[1] and (not mix or read.stopped_at == source) for read in reads)
        return True if needed and not slots else None

    def held_for(self, reader, item):
        """The least and the most time that counts towards its timeout.

        What it waits for cannot come while writers are held back, or while it queues for a working judge.
        """
        missing = {
            name for one in filter(reader.is_usable, item.group.members) for name in reader.missing(one)
        }
        since = reader.standings[item].since
        judging = [
            at
            for judge in self.readers.values()
            if judge is not reader and any(one.group is item.group for one in judge.readable())
            for name, at in judge.sets.items()
            if name in missing
        ]
        # A reader that has only just got the group may turn out to be its judge.
        latest = max(since, self.maybe_full_at, item.group.taken_in_at)
        least = 0 if self.judged & reader.requires else max(self.now - latest, 0)
        return least, self.now - max(since, self.full_at, *judging)

    def open_group(self, source, task):
        groups = (item.group for item in self.main.held() if not item.group.assembled)
        return next((group for group in groups if (group.source, group.task) == (source, task)), None)

    def _check_source(self, source):
        if self.config.get("mix") and source not in self.config["mix"]:
            raise Refusal("invalid_input", "a source that is not in the mix is refused")

    def _write(self, request, reply):
        if request.write_id in self._receipts:
            same(reply, self._receipts[request.write_id] | {"duplicate": True}, "the first write wins")
            self.free_slot(request.slot)
            return
        start, by_task = len(self.items) + 1, {}
        items = [_item(position, start, self.now, one) for position, one in enumerate(request.items, start)]
        for item in items:
            if request.slot not in self.known_slots:
                self._check_source(item.source)
            by_task.setdefault((item.source, item.task), {}).setdefault(item.run, []).append(item)
        opens = not all(self.open_group(*key) for key in by_task)
        if opens and request.slot is None:
            has_room = self._has_room(items[0].source)
            if has_room is False or (has_room is None and reply.get("error") == "buffer_full"):
                raise Refusal("buffer_full", "a full buffer holds writers back")
        check(opens or reply.get("error") != "buffer_full", "a run that an open group lacks is let in")
        self._receipts[request.write_id] = {"first": start, "count": len(items), "duplicate": False}
        if "error" not in reply:
            same(reply, self._receipts[request.write_id], "a write takes the next positions")
        self.items += items
        self.group_items = sum(item.task == items[-1].task for item in items)
        if request.slot in self.cancelled_slots:
            groups = [self._drop_on_arrival(items, "discarded")]
        else:
            slot = self.slots.get(request.slot)
            self.on_pace &= not opens or (slot is not None and slot.group is None)
            groups = [group for key, runs in by_task.items() for group in self._assemble(key, runs)]
        for item in items:
            offers = self.early_rewards.get(item.uid, {})
            for source in [one for one in offers if one in (None, item.source)][:1]:
                _give(item, *offers[source])
        for group in groups:
            self._announce(group)
        if slot := self.slots.get(request.slot):
            if slot.taken_over and (slot.group.source, slot.group.task) not in by_task:
                slot.group.planned = False
            slot.group, slot.taken_over = next((one for one in groups if not one.assembled), None), False
            if slot.group is None:
                del self.slots[request.slot]

    def _assemble(self, key, runs):
        """Put one task's runs into groups, and yield those."""
        size, group, repeated = self.config.get("group_size"), self.open_group(*key) or Group(*key), []
        for run, steps in runs.items():
            if run in {item.run for item in group.live}:
                repeated += steps
                continue
            since = group.members[0].written_at if group.members else self.now
            group.members += steps
            for item in steps:
                item.group, self.main.standings[item] = group, Standing(since)
            if len({item.run for item in group.live}) == (size or len(runs)):
                group.assembled = True
                yield group
                group = Group(*key)
        if group.members:
            yield group
        if repeated:
            yield self._drop_on_arrival(repeated, "repeated_run")

    def _drop_on_arrival(self, items, reason):
        group = Group(items[0].source, items[0].task, list(items), assembled=True)
        for item in items:
            item.group, item.dropped, self.main.standings[item] = group, reason, Standing()
        return group

    def _announce(self, group):
        """Other readers get a group once it has all its runs."""
        for reader in self.readers.values():
            if group.assembled and reader is not self.main:
                reader.take_in(group, self.now)
            reader.release_if_ready(group)

    def _review(self, items):
        for reader in self.readers.values():
            for group in dict.fromkeys(item.group for item in items):
                reader.release_if_ready(group)

    def stop_waiting(self, reader, group, *, on_fields=False):
        usable = list(filter(reader.is_usable, group.members))
        lacking = [item for item in usable if on_fields and reader.missing(item)]
        for item in usable if self.config["partial_groups"] == "drop" else lacking:
            reader.standings[item].dropped = True
            self.timed_out |= {item} if self.config["partial_groups"] == "serve" else set()
        if group.assembled:
            reader.release_if_ready(group)
        else:
            group.assembled = True
            self._announce(group)

    def close_groups(self):
        """At the end no more runs can come. Returns whether any group was open."""
        groups = dict.fromkeys(item.group for item in self.main.held() if not item.group.assembled)
        for group in groups:
            self.stop_waiting(self.main, group)
        return bool(groups)

    def _reward(self, request, _):
        stored = {item.uid: item for item in self.stored() if request.source in (None, item.source)}
        for uid, reward in request.rewards.items():
            if uid in stored:
                _give(stored[uid], reward, request.per)
            else:
                self.early_rewards.setdefault(uid, {}).setdefault(request.source, (reward, request.per))
        self._review(stored.values())

    def _set(self, request, _):
        items = {self.items[at - 1]: value for at, value in request.values.items()}
        items = {item: value for item, value in items.items() if not item.deleted}
        if any(request.name in item.own for item in items):
            raise Refusal("invalid_input", "a field that was written with the item cannot be set")
        for item, value in items.items():
            item.late.setdefault(request.name, value)
        self._review(items)
        judge = self.readers.get(request.setter["reader"], self.main)
        if judge is not self.main and any(request.name in one.requires for one in self.readers.values()):
            judge.sets[request.name] = self.now
            self.judged.add(request.name)

    def _reserve(self, request, reply):
        source, version = request.source or "", request.version
        if request.slot in self.known_slots:
            same(reply["status"], "slot" if request.slot in self.slots else "gone", "a slot is granted once")
            return
        if self.ended:
            raise Refusal("end_of_stream", "no slot is given after the end")
        self._check_source(source)
        self.reopen_source(source)
        slot = Slot(source, version, self.now, self.now + LEASE, self._take_over(source, version))
        if slot.group:
            has_room, slot.taken_over, self.on_pace = True, True, False
        elif self.config.get("pace"):
            has_room = self._has_place(request)
        else:
            has_room = self._has_room(source, sum(one.group is None for one in self.slots.values()))
        granted = reply["status"] == "slot"
        check(has_room in (None, granted), "a slot is granted if there is room, and only then", has_room)
        if granted:
            self.known_slots.add(request.slot)
            self.slots[request.slot] = slot

    def _take_over(self, source, version):
        for group in self.abandoned:
            fits = group.source == source or not self.config.get("mix")
            if (
                fits
                and self.open_group(group.source, group.task) is group
                and self.main.version_of(group) <= version
            ):
                self.abandoned.remove(group)
                return group
        return None

    def _has_place(self, request):
        self.trainer_version = request.version if self.trainer_version is None else self.trainer_version
        plan = Plan(self)
        too_late = request.version + plan.staleness <= plan.version and not plan.places(request.version)
        if too_late and not request.may_change:
            raise Refusal("invalid_input", "a version that can never be admitted is refused at once")
        if not plan.has_place_for(request.version):
            return False
        return None if self.config.get("mix") else True

    def free_slot(self, key, *, failed=False):
        slot = self.slots.pop(key, None)
        if slot and slot.group and (failed or slot.taken_over) and slot.group not in self.abandoned:
            self.abandoned.append(slot.group)
            self.review_abandoned()

    def review_abandoned(self):
        """A half group loses its place at once if the trainer does not wait for its source."""
        if mix := self.config.get("mix"):
            awaited = mix.keys() - self.finished if self.config["when_short"] == "wait" else ()
            for group in [group for group in self.abandoned if group.source not in awaited]:
                self.abandoned.remove(group)
                group.planned = self.on_pace = False

    def _slots(self, request, _):
        for key in self.slots.keys() & request.renew:
            self.slots[key].lease_until = self.now + LEASE
        for key in request.give_back:
            self.free_slot(key, failed=request.failed)
            self.known_slots.add(key)

    def move_trainer(self, version, consumer, number):
        if self.trainer_version is not None and version > self.trainer_version:
            plan = Plan(self)
            self.on_pace &= all(plan.recorded[at] >= plan.size for at in range(plan.version, version))
        elif self.trainer_version is not None and version < self.trainer_version:
            # It has gone back without a restore, so what it had read for these versions will not come again.
            for at, batch in consumer.batches.items():
                if at < number and batch.version is not None and batch.version >= version:
                    batch.version = None
        self.trainer_version = version


def _give(item, reward, per):
    """The first value wins. An episode is the steps of a run that were written together."""
    for one in item.group.members if per == "run" else [item]:
        if (one.run, one.write_start) == (item.run, item.write_start) and "reward" not in one.own:
            one.late.setdefault("reward", reward)


def _item(position, write_start, now, document):
    eid, own = document["eid"], dict(document.get("fields", {}))
    own |= {"reward": document["reward"]} if "reward" in document else {}
    return Item(
        *(position, write_start, now, document.get("source", ""), eid["task"], eid["run"], eid["step"]),
        "/".join(map(str, eid.values())),
        *(document["info"]["model_version"], len(document["tokens"]), document["priority"], own),
    )
