"""Sends each request to the worker, shows it to the reference, and compares what the two then hold."""

import secrets

from tests.model.driver import late_size
from tests.model.reference import chores
from tests.model.reference.buffer import Buffer
from tests.model.reference.rules import check, same

_STATES = ("in_flight", "dropped", "consumed", "held", "stale", "ready")
_MAY_EVICT = ("write", "set", "update", "read", "drop_consumer")


class Session:
    def __init__(self, driver, config, trace):
        self.reference = Buffer(config)
        self.sent = []
        self._driver, self._name, self._trace = driver, f"b{secrets.token_hex(5)}", trace
        self._id = self._ask("declare", config={"name": self._name, **config})["id"]

    def close(self):
        self._ask("delete", buffer_id=self._id)

    def _ask(self, verb, **body):
        reply = self._driver.call(self._name, verb, body)
        check("error" not in reply, f"a {verb} that is in order is not refused", reply)
        return reply

    def send(self, verb, body):
        self.sent.append((verb, body))
        return self._show(verb, body, self._driver.call(self._name, verb, body))

    def park(self, verb, body):
        reply = self._show(verb, body, self._driver.park(self._name, verb, body))
        self._parked = verb, body | {"resumed": True, "since": len(self.reference.items) + 1}
        return reply

    def resume(self):
        woken, reply = self._driver.resume()
        return woken, self._show(*self._parked, reply) if reply else {"status": "waiting"}

    def _show(self, verb, body, reply):
        self._trace.append(f"{verb} {_brief(body)} -> {_brief(reply)}")
        if verb == "read" and reply.get("status") == "batch":
            # A prefetch without ranks shows all of a recorded batch, and changes nothing.
            look = {"dp_rank": 0, "dp_size": 1, "ahead": True, "accept_unfit": True, "ack": [], "void": []}
            whole = self._ask("read", **body | look) if body["dp_size"] > 1 else reply
            reply["whole"] = whole.get("items", [])
        if verb == "set" and body["name"] != "reward":
            # A batch lists the sizes of late fields, so each value has its own.
            body = body | {"values": {at: late_size(value) for at, value in body["values"].items()}}
        self.reference.see(verb, body, reply)
        if self.reference.config.get("when_full") == "evict" and verb in _MAY_EVICT:
            chores.evict(self.reference, _evicted(self._stored()), must=reply.get("duplicate") is False)
        return reply

    def _stored(self):
        page = self._ask("query", limit=5000)
        return [dict(zip(page["fields"], row, strict=True)) for row in page["items"]]

    def tick(self):
        self._trace.append("the clock moves")
        self._driver.tick()
        self.reference.tick()

    def upkeep(self):
        self._driver.upkeep()
        rows = self._stored()
        stored = {row["position"] for row in rows}
        gone = [item for item in self.reference.stored() if item.position not in stored]
        self._trace.append(f"upkeep, which deletes {gone}")
        self.reference.upkeep(stored, _evicted(rows), self._driver.audit(self._name))

    def compare(self):
        self._driver.audit(self._name)
        reference, main = self.reference, self.reference.main
        stored, states = self._stored(), main.states()
        same(
            [row["position"] for row in stored],
            [one.position for one in reference.stored()],
            "what is stored",
        )
        for row, item in zip(stored, reference.stored(), strict=True):
            if not main.is_dropped(item):
                got = item, row["reward"]
                same(got, (item, item.fields.get("reward")), "a reward goes to the rollout that it was for")
            same((item, row["state"]), (item, states[item]), f"an item is {states[item]}, not {row['state']}")
            got = item, row["uses"], row["priority"]
            same(got, (item, len(main.standings[item].uses), item.priority), "uses and priorities are kept")
        for name, reader in reference.readers.items():
            stats, counts = self._ask("stats", reader=name), reader.counts()
            same(
                [stats[state] for state in _STATES], [counts[state] for state in _STATES], f"counts of {name}"
            )
            same(stats["written"], counts.total(), "the states add up")
        same(stats["open_slots"], sum(slot.group is None for slot in reference.slots.values()), "open slots")
        if pace := reference.config.get("pace"):
            same(stats["trainer_version"], reference.trainer_version, "the trainer's version")
            wasted = [item for item, state in states.items() if state == "stale"]
            promised = reference.on_pace and pace["stragglers"] == "wait"
            check(not (promised and wasted), "no admitted rollout is wasted", wasted)


def _evicted(rows):
    return {row["position"] for row in rows if row["drop_reason"] == "evicted"}


def _brief(message):
    if "write_id" in message and "items" in message:
        message = message | {
            "items": [
                f"{one.get('source', '')}:{one['eid']['task']}/{one['eid']['run']}/{one['eid']['step']}"
                f" v{one['info']['model_version']} {len(one['tokens'])}t p{one['priority']:.2f}"
                for one in message["items"]
            ]
        }
    elif "items" in message:
        message = {"status": message["status"], "items": [entry[0] for entry in message["items"]]}
    usual = {"dp_rank": 0, "dp_size": 1, "skip": 0, "drop_last": True, "records": False, "ahead": False}
    return " ".join(
        f"{name}={value[:4] if name == 'consumer' else value}"
        for name, value in message.items()
        if value not in (None, []) and value != usual.get(name)
    )
