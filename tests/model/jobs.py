"""The consumers' side of the protocol: ranks that read in lockstep, one request at a time."""

from dataclasses import dataclass, field

from tests.model.reference.rules import LEASE, check


@dataclass(eq=False)
class Rank:
    index: int
    redo: list
    next: int
    ack: list = field(default_factory=list)
    void: list = field(default_factory=list)
    last_ask: dict | None = None
    """What its prefetch goes by."""
    got: tuple | None = None
    """The outcome of its read in this step."""

    @property
    def number(self):
        return self.redo[0] if self.redo else self.next

    def move_on(self):
        self.next = max(self.next, self.number + 1)
        self.redo = self.redo[1:]


class Job:
    def __init__(self, session, *, name, launch, reader, size, draw_ask):
        self.name, self.launch, self.reader, self.size = name, launch, reader, size
        self.running = True
        self.epoch, self._restores = None, 0
        self.version = 0
        self.versions = {}
        """The version of the weights at each batch that it has had."""
        self.holding = None
        """The number and positions of the last batch."""
        self.ranks, self.id = [], None
        self._session, self._draw_ask = session, draw_ask

    def speaker(self):
        return {"consumer": self.id, "reader": self.reader, "launch": self.launch, "epoch": self.epoch}

    def _body(self, rank, **fields):
        ranks = {"dp_rank": rank.index, "dp_size": self.size}
        return self.speaker() | ranks | {"ack": list(rank.ack), "void": list(rank.void)} | fields

    def _heard(self, rank, body, reply):
        self.running &= "error" not in reply
        if "error" not in reply:
            rank.ack = [number for number in rank.ack if number not in body["ack"]]
            rank.void = [number for number in rank.void if number not in body["void"]]
        return reply

    def call(self, verb, rank, **fields):
        body = self._body(rank, **fields)
        return self._heard(rank, body, self._session.send(verb, body))

    def join(self, reader_config):
        for index in range(self.size):
            body = {"name": self.name, "launch": self.launch, "reader": self.reader, "lease": LEASE}
            body |= {"reader_config": reader_config, "dp_rank": index, "dp_size": self.size}
            body["request_id"] = f"j{len(self._session.sent)}"
            if "error" in (reply := self._session.send("join", body)):
                self.running = False
                return
            self.id, self.epoch, self._joined_at = reply["consumer"], reply["epoch"], reply["next"]
            self.ranks.append(Rank(index, reply["unacknowledged"], reply["next"]))
        self.ask_anew()

    def ask_anew(self):
        self.ask = self._draw_ask(self)

    @property
    def reading(self):
        return [rank for rank in self.ranks if rank.got is None]

    def read_request(self, rank):
        return self._body(rank, number=rank.number, skip=0, records=False, **self.ask)

    def read(self, rank):
        body = self.read_request(rank)
        return self.hear_read(rank, body, self._session.send("read", body))

    def hear_read(self, rank, body, reply):
        status = self._heard(rank, body, reply).get("status")
        if status in (None, "waiting"):
            return status
        number = rank.number
        rank.move_on()
        rank.void += [number] * (status == "unfit")
        if status == "end" and (reply.get("current") or number >= self._joined_at):
            rank.got = number, None
        elif status == "batch":
            rank.got, rank.last_ask = (number, [entry[0] for entry in reply["whole"]]), self.ask
        if not self.reading:
            self._finish_step()
        return status

    def _finish_step(self):
        outcomes = [(rank.got[0], rank.got[1] is None) for rank in self.ranks]
        check(len(set(outcomes)) == 1, "ranks agree on every batch and on the end", outcomes)
        number, positions = self.ranks[0].got
        if positions is not None:
            self.holding, self.versions[number] = (number, positions), self.version
            self.version += 1
        for rank in self.ranks:
            rank.ack += [rank.got[0]] * (rank.got[1] is not None)
            rank.got = None
        self.ask_anew()

    def prefetch(self, rank, further):
        """Poll ahead with the last read's arguments. That acknowledges nothing."""
        body = self._body(rank, number=rank.number + further, skip=0, records=False, **rank.last_ask)
        self._session.send("read", body | {"ahead": True, "ack": [], "void": []})

    def nack(self):
        [rank], (number, _) = self.ranks, self.holding
        rank.ack.remove(number)
        self.call("settle", rank, nack=[number])
        self.version = self.versions[number]
        self.ask_anew()

    def restore(self, number, version, keep, request_id):
        for rank in self.ranks:
            body = self._body(rank, number=number, keep=keep, restore=True, restores=self._restores + 1)
            body["request_id"] = f"{request_id}/{rank.index}"
            # What it has not acknowledged yet, it has not trained on.
            if "error" in (reply := self._session.send("checkpoint", body | {"ack": [], "void": []})):
                self.running = rank.index == 0 and reply["error"] == "invalid_input"
                return
            self._joined_at = reply["next"]
        self.epoch, self._restores = reply["epoch"], self._restores + 1
        self.ranks = [Rank(rank.index, [], number) for rank in self.ranks]
        self.version, self.holding = version, None
        self.ask_anew()
