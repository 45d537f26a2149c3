"""The logic behind `Experiment` and `AsyncExperiment`."""

from collections.abc import Coroutine
from typing import Any

from rollq.client.session import Session
from rollq.core.experiment_config import ExperimentConfig
from rollq.experiments.attempts import Attempt, Ender
from rollq.experiments.dealing import Dealer
from rollq.experiments.link import Link, check_step
from rollq.experiments.outcomes import Outcome, check_reward
from rollq.experiments.reports import Evaluation, History, Version
from rollq.producers.reservations import Leases
from rollq.transport.episodes import AttemptId, open_key


class ExperimentEngine:
    def __init__(self, declared: ExperimentConfig | str, session: Session) -> None:
        self.link = Link(declared, session)
        self._leases = Leases(session, self.link.name, verb="leases")
        self.ender = Ender(self.link, self._leases)
        self.dealer = Dealer(self.link, self._leases, self.ender)

    async def config(self) -> ExperimentConfig:
        """The settings as they are stored now."""
        return await self.link.config()

    async def update(self, /, **changes: Any) -> ExperimentConfig:
        """Change `mix`, `groups_per_step`, `max_staleness`, `epochs`, `hold_timeout` or retention."""
        return await self.link.update(changes)

    async def end(self) -> None:
        """Deal nothing more. Open episodes may finish, and the trainer gets what there is."""
        await self.link.change("end", {})

    async def rollback(self, step: int) -> None:
        """Fence the trainer, revoke the versions after a step, and deal again what they have touched."""
        await self.link.change("rollback", {"step": check_step(step)})

    async def version(self, version_id: str) -> Version | None:
        """The version with this id, if there is one."""
        return await self.link.version(version_id)

    async def evaluations(self) -> list[Evaluation]:
        """Oldest first, without those that were cancelled."""
        return await self.link.evaluations()

    async def history(self) -> History:
        """The versions, rollbacks, evaluations and batches, and the attempts that have stored nothing."""
        return await self.link.history()

    def reward(self, episode_id: str, value: float) -> Coroutine[Any, Any, bool]:
        """Give a reward, before or after `finish`. The first wins. False if the attempt was lost."""
        return self._reward({"episode": str(AttemptId.parse(episode_id)), "reward": check_reward(value)})

    async def _reward(self, request: dict[str, Any]) -> bool:
        return bool((await self.link.call("reward_episode", request))["counts"])

    async def check_key(self, key: str) -> bool:
        """Whether this is the key of an attempt that takes model calls."""
        if (opened := open_key(key)) is None:
            return False
        return bool((await self.link.call("check_key", {"episode": opened[0], "key": opened[1]}))["open"])

    async def renew(self, episode_id: str) -> bool:
        """Renew the lease of an episode from `deal`. False if it is no longer open."""
        return not (await self.link.call("leases", {"renew": [str(AttemptId.parse(episode_id))]}))["lost"]

    def finish(
        self, episode_id: str, /, reward: float | None = None, **fields: Any
    ) -> Coroutine[Any, Any, bool]:
        """As `Episode.finish`, from any process, with the stored turns. True again if it is repeated."""
        attempt = Attempt(self.link, AttemptId.parse(episode_id), None)
        return self.ender.finish([(attempt, Outcome.of(reward, fields))])

    async def fail(self, episode_id: str, reason: object) -> bool:
        """As `Episode.fail`, from any process."""
        return await self.ender.fail([Attempt(self.link, AttemptId.parse(episode_id), None)], reason)

    def check_fork(self) -> None:
        """Open episodes stay with the process that was dealt them, and a child misses nothing else."""

    async def close(self, error: BaseException | None = None) -> None:
        try:
            await self._leases.close()
        finally:
            await self.link.session.connection.close()
