"""One seeded run: explorers, judges, jobs and an operator take turns at random, and time passes."""

import itertools
import random
from functools import partial

from tests.model import scenario
from tests.model.jobs import Job
from tests.model.reference.pacing import Plan
from tests.model.reference.rules import LEASE, check
from tests.model.session import Session

_STEPS = []
_TASKS = 4


def step(weight, *needs):
    """Something that may happen next, if the run has these features. It returns False if it cannot now."""

    def register(method):
        _STEPS.append((method, weight, set(needs)))
        return method

    return register


class Machine:
    def __init__(self, driver, seed, features=None):
        self.draw = random.Random(seed)
        self.features = features or scenario.draw_features(self.draw)
        self.config = scenario.draw_config(self.draw, self.features)
        self.trace = [f"seed {seed}: {sorted(self.features)}", str(self.config)]
        self.session = Session(driver, self.config, self.trace)
        self.reference, self.send = self.session.reference, self.session.send
        self.jobs, self.slots, self.places, self.readers = [], {}, {}, {}
        self.parked = None
        self._rewarded_early = {}
        self.version = 0
        self._serial = itertools.count(1)
        whole = self.pace or self.chance(0.5)
        self.units = ["groups"] + ["tokens"] * ("tokens" in self.features) + ["items"] * (not whole) * 2
        self.keep = self.draw.randint(1, 2)

    def run(self, count):
        steps = [(method, weight) for method, weight, needs in _STEPS if needs <= self.features]
        try:
            self.start_job()
            while count:
                [method] = self.draw.choices(*zip(*steps, strict=True))
                if method(self) is not False:
                    self.jobs = [job for job in self.jobs if job.running]
                    self.session.compare()
                    if self.parked and self.chance(0.7):
                        self._resume_long_poll()
                    count -= 1
        except Exception as error:
            error.add_note("\n".join(self.trace))
            raise
        finally:
            self.session.close()

    @property
    def pace(self):
        return self.reference.config.get("pace")

    def chance(self, probability):
        return self.draw.random() < probability

    def maybe(self, feature, probability=0.5):
        return feature in self.features and self.chance(probability)

    def pick(self, options):
        return self.draw.choice(options) if (options := list(options)) else None

    def new(self, prefix):
        return f"{prefix}{next(self._serial)}"

    def change(self, verb, **body):
        return self.send(verb, {"request_id": self.new("r"), **body})

    # Explorers

    def _source(self):
        mix = self.reference.config.get("mix")
        if mix:
            return self.draw.choices([*mix, "stray"], [*mix.values(), 0.1])[0]
        return self.draw.choice(["", "a"]) if "slots" in self.features else ""

    def _priority(self):
        return 0.0 if self.maybe("weights", 0.15) else self.draw.uniform(0.1, 5)

    def _rollouts(self, source, task, version, runs):
        """All of an id but its suffix comes again and again. The last task's rollouts bring their rewards."""
        own = {"fields": {"ref": 1}} if self.maybe("fields", 0.3) else {}
        items = []
        for run in runs:
            last = self.draw.choice([0, 0, 1])
            for number in range(last + 1):
                suffix = self._rewarded_early.pop((task, run), None) or self.new("")
                item = {
                    "eid": {"batch": "0", "task": task, "run": run, "step": number, "suffix": suffix},
                    "tokens": [1] * self.draw.randint(2, 6),
                    "info": {"model_version": max(version - self.maybe("floors", 0.2), 0)},
                    "priority": self._priority(),
                }
                if task == f"t{_TASKS - 1}" and self.chance(0.9 if number == last else 0.5):
                    item["reward"] = self.draw.random()
                items.append(item | own | ({"source": source} if source else {}))
        return items

    def _runs(self, source, task):
        size, group = self.config.get("group_size"), self.reference.open_group(source, task)
        if not size:
            return range(self.draw.randint(1, 2))
        lacking = [run for run in range(size) if not group or run not in {item.run for item in group.live}]
        runs = range(size) if self.chance(0.15) else lacking
        return self.draw.sample(runs, self.draw.randint(1, len(runs)))

    @step(8)
    def write(self):
        if self.pace and not self.maybe("amendments", 0.05):
            return False
        source, items = self._source(), []
        self.version += self.maybe("floors", 0.3)
        for task in self.draw.sample(range(_TASKS), self.draw.choice([1, 1, 2])):
            version = max(self._weights() - self.draw.choice([0, 0, 1, 2]), 0)
            items += self._rollouts(source, f"t{task}", version, self._runs(source, f"t{task}"))
        return self.send("write", {"write_id": self.new("w"), "items": items})

    def _weights(self):
        trainers = [job.version for job in self.jobs if job.reader is None]
        return max(trainers, default=self.reference.trainer_version or 0) if self.pace else self.version

    @step(3, "slots")
    @step(9, "pace")
    def reserve(self):
        self._reserve(self._source(), max(self._weights() - self.draw.choice([0, 0, 0, 1, 3]), 0))

    def _reserve(self, source, version):
        slot = self.new("s")
        request = {"slot": slot, "holder": "e", "version": version, "source": source, "lease": LEASE}
        request["may_change"] = self.chance(0.7)
        if self.maybe("long polls") and not self.parked:
            self._park("reserve", request, partial(self._hear_reserve, request))
        else:
            self._hear_reserve(request, self.send("reserve", request))
        return slot in self.slots

    def _hear_reserve(self, request, reply):
        """Returns whether the explorer has got what it waited for."""
        slot, source, version = request["slot"], request["source"], request["version"]
        if granted := reply.get("status") == "slot":
            half = self.reference.slots[slot].group
            self.slots[slot] = source, half.task if half and self.chance(0.5) else self.new("p"), version
        return granted

    def _check_progress(self, job):
        """The trainer waits. If nothing is on its way, one of the sources that are left must get a slot."""
        reference = self.reference
        if not (reference.ended or Plan(reference).pending() or job.version != reference.trainer_version):
            sources = sorted(reference.config.get("mix", {""}))
            sources = [source for source in sources if source not in reference.finished] or sources
            granted = any(self._reserve(source, job.version) for source in sources)
            check(granted, "a trainer and the explorers never wait for each other")

    @step(3, "slots")
    @step(7, "pace")
    def fill_slot(self):
        if not (slot := self.pick(self.slots)):
            return False
        source, task, version = self.slots[slot]
        items = self._rollouts(source, task, version, self._runs(source, task))
        self.send("write", {"write_id": self.new("w"), "slot": slot, "items": items})
        if not self.reference.open_group(source, task):
            del self.slots[slot]
        return True

    @step(1, "slots")
    def lose_slot(self):
        """Its explorer gives it back, or dies."""
        if not (slot := self.pick(self.slots)):
            return False
        del self.slots[slot]
        if self.chance(0.5):
            self.send("slots", {"give_back": [slot], "failed": self.chance(0.5)})
        return True

    @step(1, "mix", "end")
    def come_or_go(self):
        """The writer of one source."""
        writer = self._source()
        verb = "release" if writer in self.reference.writers else "acquire"
        return self.change(verb, writer=writer, source=writer)

    # Judges

    @step(6, "rewards")
    def reward(self):
        waiting = [item for item in self.reference.main.held() if "reward" not in item.fields]
        some = waiting[:4] if self.chance(0.7) else self.reference.items[-6:]
        if not (item := self.pick(some)):
            return False
        uids = [one.uid for one in ([item] if self.chance(0.5) else item.group.members)]
        if self.chance(0.3):
            suffix = self._rewarded_early.setdefault((item.task, item.run), self.new(""))
            uids = [f"0/{item.task}/{item.run}/0/{suffix}"]
        return self.change(
            "reward",
            rewards={uid: self.draw.random() for uid in uids},
            source=self.draw.choice([item.source, item.source, None, "b"]),
            per=self.draw.choice(["experience", "run"]),
        )

    @step(6, "fields")
    @step(1, "readers")
    def set_field(self):
        name = "ref" if "rewards" in self.features else self.draw.choice(["ref", "reward"])
        held = [item for reader in self.reference.readers.values() for item in reader.held()]
        items = [item for item in held if name not in item.own] if self.chance(0.8) else self.reference.items
        if not (items and (job := self.pick(self.jobs))):
            return False
        values = {
            item.position: self.draw.random() if name == "reward" else "x" * self.draw.randint(1, 30)
            for item in self.draw.sample(items, min(len(items), 5))
        }
        return self.send(
            "set", {"write_id": self.new("f"), "setter": job.speaker(), "name": name, "values": values}
        )

    @step(0.5, "readers", "amendments")
    def drop(self):
        if not (job := self.pick(job for job in self.jobs if job.holding)):
            return False
        return self.change("drop", positions=job.holding[1][:1], **job.speaker())

    # Jobs

    def _ask(self, habit, job):
        if self.pace and job.reader is None:
            ask = {"unit": "groups", "size": self.pace["groups_per_version"], "version": job.version}
            return ask | {"floor": None, "drop_last": habit["drop_last"]}
        if self.chance(0.1):
            habit |= self._habit(job.size)
        floor = max(self.version - self.draw.choice([0, 1, 1, 2]), 0)
        return habit | {"floor": floor if self.maybe("floors", 0.7 if job.reader is None else 0.1) else None}

    def _habit(self, ranks):
        unit = self.draw.choice(self.units)
        size = {"items": self.draw.randint(1, 3), "groups": self.draw.randint(1, 2), "tokens": 12}[unit]
        return {"unit": unit, "size": size * ranks, "drop_last": self.chance(0.5)}

    @step(1.5)
    def start_job(self):
        reader = self.draw.choice(["judge", "tail"]) if self.jobs and self.maybe("readers") else None
        name = self.draw.choice(["x", "x", "y"]) if self.maybe("names", 0.8) else None
        name = "x" if self.pace and reader is None else name
        if len(self.jobs) >= 4 and name is None:
            return False
        job = Job(
            self.session,
            name=name,
            launch=self.new("l") if name and self.maybe("launches", 0.85) else None,
            reader=reader,
            size=(size := 2 if name and self.maybe("ranks", 0.7) else 1),
            draw_ask=partial(self._ask, self._habit(size)),
        )
        if reader and reader not in self.reference.readers:
            self.readers[reader] = scenario.draw_reader(self.draw, reader, self.config)
        self._replace(job)
        job.version = self._version_to_resume()
        job.join(self.readers.get(reader))
        self.jobs.append(job)
        if job.running and self.maybe("checkpoints", 0.6):
            self._restore(job)
        # A new reader takes in what is stored by its first read.
        if job.running and reader:
            job.read(job.ranks[0])
        return True

    def _version_to_resume(self):
        """A trainer that restarts has the weights from after its last acknowledged batch."""
        done = [batch.version for batch in self.reference.main.batches() if batch.status == "acknowledged"]
        return max((version + 1 for version in done if version is not None), default=0)

    def _replace(self, job):
        """Earlier starts under its name are dead, or go on as zombies."""
        for earlier in self.jobs:
            if job.name and (earlier.name, earlier.reader) == (job.name, job.reader):
                earlier.running &= self.maybe("zombies", 0.7)

    @step(12)
    def read(self):
        if not (job := self.pick(self.jobs)):
            return False
        rank = self.pick(job.reading)
        if self.maybe("long polls", 0.4) and not self.parked:
            body = job.read_request(rank)
            self._park("read", body, partial(self._hear_read, job, rank, body))
        elif job.read(rank) == "waiting":
            if self.pace and job.reader is None:
                self._check_progress(job)
            if job.size == 1 and self.chance(0.4):
                job.call("give_up", rank)
                job.ask_anew()
        return True

    def _hear_read(self, job, rank, body, reply):
        """Returns whether the rank has got what it waited for. It may have given the read up since."""
        current = job.read_request(rank) | {"ack": body["ack"], "void": body["void"]}
        return rank in job.reading and current == body and job.hear_read(rank, body, reply) == "batch"

    def _park(self, verb, body, hear):
        if (reply := self.session.park(verb, body)).get("parked"):
            self.parked = verb, body, hear, self.reference.now
        hear(reply)

    def _resume_long_poll(self):
        (verb, body, hear, since), self.parked = self.parked, None
        woken, reply = self.session.resume()
        check(
            not hear(reply) or woken or since < self.reference.now, f"a {verb} is woken by what it waits for"
        )
        if reply.get("parked") and self.chance(0.9):
            self._park(verb, body, hear)

    @step(5, "prefetch")
    def prefetch(self):
        ranks = [(job, rank) for job in self.jobs for rank in job.ranks if rank.last_ask]
        if not ranks:
            return False
        job, rank = self.pick(ranks)
        consumer = next((one for one in self._consumers() if one.id == job.id), None)
        return job.prefetch(rank, int(bool(consumer) and rank.number < consumer.next and self.chance(0.5)))

    def _consumers(self):
        return [one for reader in self.reference.readers.values() for one in reader.consumers]

    @step(2)
    def settle(self):
        if not (job := self.pick(self.jobs)):
            return False
        rank = self.pick(job.ranks)
        may_nack = job.size == 1 and job.holding and job.holding[0] in rank.ack
        return job.nack() if may_nack and self.maybe("attempts") else job.call("settle", rank)

    @step(0.7)
    def stop_job(self):
        """It leaves, or dies."""
        if not (job := self.pick(self.jobs)):
            return False
        for rank in job.ranks if self.chance(0.5) else ():
            job.call("leave", rank)
        job.running = False
        return True

    def _between_steps(self):
        return self.pick(job for job in self.jobs if job.name and len(job.reading) == job.size)

    @step(2, "checkpoints")
    def save(self):
        if not (job := self._between_steps()):
            return False
        self.places.setdefault(job.id, []).append((job.ranks[0].number, job.version))
        return job.call("checkpoint", job.ranks[0], number=job.ranks[0].number, keep=self.keep)

    @step(1, "checkpoints")
    def go_back(self):
        return self._restore(job) if (job := self._between_steps()) else False

    def _restore(self, job):
        """To a saved place, or by `seek` to any batch."""
        places = self.places.get(job.id, [])[-3:] + list(job.versions.items())[-2:]
        if job.name and places:
            job.restore(*self.pick(places), self.keep, self.new("r"))

    @step(0.7, "names", "readers")
    def replay(self):
        if not (
            job := self.pick(job for job in self.jobs if job.name and job.reader in self.reference.readers)
        ):
            return False
        number = self.draw.randint(1, job.ranks[0].next)
        return self.session.send("replay", {"name": job.name, "reader": job.reader, "number": number})

    # The operator

    def _filters(self):
        if self.chance(0.3):
            return {"model_version_min": max(self._weights() - self.draw.randint(0, 1), 0)}
        return {"positions": [max(len(self.reference.items) - self.draw.randrange(8), 1)]}

    @step(1.2, "amendments")
    def discard(self):
        return self.change("discard", filters=self._filters())

    @step(0.7, "amendments")
    def reset(self):
        return self.change("reset", filters=self._filters() if self.chance(0.7) else {})

    @step(1, "amendments")
    @step(1, "weights")
    def prioritize(self):
        if not (item := self.pick(self.reference.stored())):
            return False
        return self.change("prioritize", priorities=[[item.position, self._priority()]])

    @step(0.5, "amendments")
    def update(self):
        changes = {"capacity": self.draw.randint(1, 8)} if "capacity" in self.config else {}
        if "mix" in self.config:
            changes["mix"] = self.pick(scenario.MIXES)
        if self.pace and self.chance(0.5):
            changes["pace"] = scenario.draw_pace(self.draw, self.features)
        return self.change("update", changes=changes)

    @step(0.3, "amendments")
    def drop_consumer_or_reader(self):
        if not (consumer := self.pick(self._consumers())):
            return False
        if consumer.reader.name and self.chance(0.5):
            return self.change("drop_reader", reader=consumer.reader.name)
        return self.change("drop_consumer", consumer=consumer.id, reader=consumer.reader.name)

    @step(1, "end")
    def end_or_reopen(self):
        return self.change("acquire", writer="e") if self.reference.ended else self.change("end")

    # The network, and time

    @step(5, "late copies")
    def repeat(self):
        verb, body = self.draw.choice(self.session.sent[-self.draw.choice([1, 5, 30]) :])
        if verb in ("join", "replay") and body["reader"] not in self.reference.readers:
            return False
        self.trace.append("a late copy:")
        return self.send(verb, body)

    @step(2)
    def let_time_pass(self):
        self.session.tick()
        for job in self.jobs:
            # A zombie may be frozen.
            if not self.maybe("zombies", 0.2):
                job.call("settle", job.ranks[0], ack=[], void=[])
        # The floor stays that of the last to go, so leases lapse one at a time.
        for one in [one for one in self._consumers() if one.active and one.lease_until < self.reference.now][
            1:
        ]:
            speaker = {
                "consumer": one.id,
                "reader": one.reader.name,
                "launch": one.launch,
                "epoch": one.epoch,
            }
            self.send("settle", speaker)
        if self.slots:
            self.send("slots", {"renew": list(self.slots)})
        self.session.upkeep()

    @step(2, "retention")
    def upkeep(self):
        self.session.upkeep()
