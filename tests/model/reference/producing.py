"""The verbs of producers and judges."""

from tests.model.reference.items import Group, Item, Standing
from tests.model.reference.pacing import Plan, Slot
from tests.model.reference.rules import LEASE, Refusal, check, same


class Producing:
    @property
    def read_is_waiting(self):
        return any(consumer.waiting for consumer in self.main.consumers)

    def taking_capacity(self):
        return self.main.readable(self.main.floors[1], self.main.by_group)

    @property
    def is_full(self):
        capacity = self.config.get("capacity") if self.config.get("when_full") != "evict" else None
        return capacity is not None and len(self.taking_capacity()) >= capacity and not self.read_is_waiting

    @property
    def is_crowded(self):
        return len(self.main.held()) >= self.config.get("max_held", float("inf"))

    def held_for(self, item):
        """Time in which writers were held back does not count: what it waits for may have been among them."""
        return self.now - max(item.written_at, self.full_at)

    def open_group(self, source, task):
        groups = (item.group for item in self.main.held() if not item.group.assembled)
        return next((group for group in groups if (group.source, group.task) == (source, task)), None)

    def _check_source(self, source):
        if self.config.get("mix") and source not in self.config["mix"]:
            raise Refusal("invalid_input", "a source that is not in the mix is refused")

    def _write(self, request, reply):
        if request.write_id in self._receipts:
            same(reply, self._receipts[request.write_id] | {"duplicate": True}, "the first write wins")
            self.slots.pop(request.slot, None)
            return
        start, by_task = len(self.items) + 1, {}
        items = [_item(position, start, self.now, one) for position, one in enumerate(request.items, start)]
        for item in items:
            self._check_source(item.source)
            by_task.setdefault((item.source, item.task), {}).setdefault(item.run, []).append(item)
        opens = not all(self.open_group(*key) for key in by_task)
        if opens and request.slot is None and (self.is_full or self.is_crowded):
            raise Refusal("buffer_full", "a full buffer holds writers back")
        check(opens or reply.get("error") != "buffer_full", "a run that an open group lacks is let in")
        self._receipts[request.write_id] = {"first": start, "count": len(items), "duplicate": False}
        if "error" not in reply:
            same(reply, self._receipts[request.write_id], "a write takes the next positions")
        self.items += items
        if request.slot in self.cancelled_slots:
            self._drop_on_arrival(items, "discarded")
            self._note_rollouts(items)
            return
        self.on_pace &= not opens or (request.slot in self.slots and self.slots[request.slot].counts)
        groups = [group for key, runs in by_task.items() for group in self._assemble(key, runs)]
        self._note_rollouts(items)
        for group in groups:
            self._announce(group)
        if request.slot in self.slots:
            self.slots[request.slot].counts = False
            if all(item.group.assembled for item in items):
                del self.slots[request.slot]

    def _note_rollouts(self, items):
        for item in items if "reward" in self.main.requires else ():
            if item.dropped != "repeated_run" and "reward" not in item.own:
                self.rewards.note_arrival(item)

    def _assemble(self, key, runs):
        """Put one task's runs into groups, and yield those."""
        size, group = self.config.get("group_size"), self.open_group(*key) or Group(*key)
        for run, steps in runs.items():
            if run in {item.run for item in group.live}:
                self._drop_on_arrival(steps, "repeated_run")
                continue
            group.members += steps
            for item in steps:
                item.group, self.main.standings[item] = group, Standing()
            if len({item.run for item in group.live}) == (size or len(runs)):
                group.assembled = True
                yield group
                group = Group(*key)
        yield group

    def _drop_on_arrival(self, items, reason):
        group = Group(items[0].source, items[0].task, list(items), assembled=True)
        for item in items:
            item.group, item.dropped = group, reason
            for reader in self.readers.values():
                reader.standings[item] = Standing()

    def _announce(self, group):
        """Other readers get a group once it has all its runs."""
        for reader in self.readers.values():
            if group.assembled and reader is not self.main:
                reader.standings |= {item: Standing() for item in group.live}
            reader.release_if_ready(group)
        if group.assembled:
            group.members = group.live

    def _review(self, items):
        for reader in self.readers.values():
            for group in dict.fromkeys(item.group for item in items):
                reader.release_if_ready(group)

    def stop_waiting(self, reader, group, required=frozenset()):
        for item in filter(reader.is_usable, group.members):
            if self.config["partial_groups"] == "drop" or not required <= item.fields.keys():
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
        held = self.main.held()
        for rid, reward in request.rewards.items():
            _, task, run = rid.split("/")
            self.rewards.give((request.source or "", task, int(run)), reward, held)
        self._review(held)

    def _set(self, request, _):
        items = {self.items[at - 1]: value for at, value in request.values.items()}
        items = {item: value for item, value in items.items() if not item.deleted}
        if any(request.name in item.own for item in items):
            raise Refusal("invalid_input", "a field that was written with the item cannot be set")
        for item, value in items.items():
            item.late.setdefault(request.name, value)
        self._review(items)

    def _reserve(self, request, reply):
        source, version = request.source or "", request.version
        if request.slot in self.known_slots:
            same(reply["status"], "slot" if request.slot in self.slots else "gone", "a slot is granted once")
            return
        if self.ended:
            raise Refusal("end_of_stream", "no slot is given after the end")
        self._check_source(source)
        has_room = True
        if self.config.get("pace"):
            self.trainer_version = version if self.trainer_version is None else self.trainer_version
            plan = Plan(self)
            if plan.is_too_late(source, version) and not request.may_change:
                raise Refusal("invalid_input", "a version that can never be admitted is refused at once")
            has_room = plan.fits([*plan.outstanding(ready=True), (source, version)], source, since=version)
            has_room &= not plan.is_too_late(source, version)
        same(reply["status"], "slot" if has_room else "waiting", "a slot is granted if it keeps the pace")
        if has_room:
            self.known_slots.add(request.slot)
            self.slots[request.slot] = Slot(source, version, self.now, self.now + LEASE)

    def _slots(self, request, _):
        for key in self.slots.keys() & request.renew:
            self.slots[key].lease_until = self.now + LEASE
        for key in request.give_back:
            self.slots.pop(key, None)
            self.known_slots.add(key)

    def move_trainer(self, version, consumer, number):
        if self.trainer_version is not None and version > self.trainer_version:
            plan = Plan(self)
            self.on_pace &= all(len(plan.read_at(at)) == plan.size for at in range(plan.version, version))
        elif self.trainer_version is not None and version < self.trainer_version:
            # It has gone back without a restore, so what it had read for these versions will not come again.
            for at, batch in consumer.batches.items():
                if at < number and batch.version is not None and batch.version >= version:
                    batch.version = None
        self.trainer_version = version


def _item(position, write_start, now, document):
    eid, own = document["eid"], dict(document.get("fields", {}))
    own |= {"reward": document["reward"]} if "reward" in document else {}
    return Item(
        *(position, write_start, now, document.get("source", ""), eid["task"], eid["run"], eid["step"]),
        *(document["info"]["model_version"], len(document["tokens"]), document["priority"], own),
    )
