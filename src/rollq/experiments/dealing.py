"""Waiting to be dealt episodes, and fetching their task."""

import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollq.client.session import new_id
from rollq.core.checks import check_id, check_number
from rollq.core.errors import EndOfStream, InvalidInput, UnknownBuffer
from rollq.core.limits import DAY
from rollq.experiments.attempts import Attempt, Ender
from rollq.experiments.journal import Lost
from rollq.experiments.link import Link
from rollq.experiments.reports import Version
from rollq.experiments.tasks import Tasks
from rollq.items.task import Task
from rollq.producers.reservations import Leases
from rollq.transport import episodes, protocol
from rollq.transport.episodes import AttemptId
from rollq.transport.flow_control import Deadline

# The more explorers wait, the less often each asks again, so that together they cost the workers little.
_WAIT_PER_EXPLORER = 0.03
_jitter = random.SystemRandom()


@dataclass(frozen=True)
class Wish:
    sources: list[str] | None
    lease: float
    whole: bool
    renewed: bool = True

    @classmethod
    def of(
        cls, sources: Sequence[str] | str | None, lease: float, *, whole: bool, renewed: bool = True
    ) -> "Wish":
        if not 1 <= (lease := check_number(lease, "lease")) <= DAY:
            raise InvalidInput(f"lease must be from 1 to {DAY:g} seconds, not {lease}")
        listed = [sources] if isinstance(sources, str) else None if sources is None else list(sources)
        if listed == []:
            raise InvalidInput("sources is empty, so nothing would be dealt; None stands for all")
        return cls(listed and [check_id(source, "a source") for source in listed], lease, whole, renewed)


@dataclass(frozen=True)
class Hand:
    """The attempts of one deal."""

    task: Task
    source: str
    version: Version
    evaluation: bool
    temperature: float
    attempts: list[Attempt]
    secrets: list[str] = field(repr=False)


class Dealer:
    def __init__(self, link: Link, leases: Leases, ender: Ender) -> None:
        self.link, self.leases, self.ender, self.holder = link, leases, ender, new_id()
        self.tasks = Tasks(link.session)


class Dealing:
    """One wait for a hand. Its caller must `cancel` it unless it takes the hand."""

    def __init__(self, dealer: Dealer, wish: Wish) -> None:
        self._dealer, self._link, self._wish = dealer, dealer.link, wish
        self._ticket: str | None = None
        self._held: list[str] = []
        self.reason = ""

    async def wait(self, patience: Deadline) -> Hand | None:
        """None if nothing was dealt in time, and `reason` then says why."""
        config, wish, start, crowd = await self._link.open(), self._wish, time.monotonic(), 0
        count, seed = config.group_size if wish.whole else 1, b""
        while True:
            if self._ticket is None:
                self._ticket, seed = new_id(), os.urandom(32)
            secrets = [episodes.secret_of(seed, index) for index in range(count)]
            longest = min(
                protocol.MAX_WAIT + crowd * _WAIT_PER_EXPLORER * _jitter.uniform(0.5, 1),
                protocol.LONGEST_WAIT,
            )
            request: dict[str, Any] = {
                "ticket": self._ticket,
                "holder": self._dealer.holder,
                "keys": list(map(episodes.digest_of, secrets)),
            }
            request |= {"sources": wish.sources, "lease": wish.lease, "whole": wish.whole}
            request |= {"wait": min(patience.remaining, longest), "waited": time.monotonic() - start}
            reply = await self._link.call("deal", request)
            match reply["status"]:
                case "end":
                    self._ticket = None
                    raise EndOfStream(f"the experiment {self._link.name!r} has ended")
                case "more_keys":
                    count = reply["count"]
                case "waiting":
                    self.reason, crowd = reply["reason"], reply["waiting"]
                    if not patience.remaining:
                        return None
                case "dealt" if hand := await self._take(reply, self._ticket, secrets, config.temperature):
                    return hand
                case _:
                    await self.cancel()

    async def _take(
        self, reply: dict[str, Any], ticket: str, secrets: list[str], temperature: float
    ) -> Hand | None:
        group, dealer, dealt = reply["group"], self._dealer, reply["episodes"]
        attempts = [
            Attempt(self._link, AttemptId(group["number"], run, ticket), group) for run, _, _ in dealt
        ]
        self._held = [attempt.id for attempt in attempts] if self._wish.renewed else []
        for attempt_id in self._held:
            dealer.leases.hold(attempt_id, self._wish.lease)
        try:
            task = await dealer.tasks.get(group, reply["order"])
            for attempt in (attempt for attempt, (_, _, saved) in zip(attempts, dealt, strict=True) if saved):
                await attempt.resume()
        except Lost:
            return None
        except (InvalidInput, UnknownBuffer) as error:
            where = f"task {group['position']} of {group['tasks']!r}"
            await dealer.ender.fail(attempts, f"{where} or its saved turns cannot be read: {error}")
            return None
        version, own = self._link.remember(reply["version"]), [secrets[index] for _, index, _ in dealt]
        return Hand(
            task, group["source"], version, group["evaluation"] is not None, temperature, attempts, own
        )

    async def cancel(self) -> None:
        """A request that is still out may be granted, and nobody would hear of it."""
        ticket, self._ticket = self._ticket, None
        while self._held:
            self._dealer.leases.forget(self._held.pop())
        if ticket is not None and self._link.is_open:
            await self._dealer.leases.give_back(ticket)
