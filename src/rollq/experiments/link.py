"""An experiment as its clients know it, and the requests that need no lease."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from rollq.client.session import Description, Parse, Session, new_id
from rollq.core.checks import brief, check_int
from rollq.core.errors import InvalidInput, UnknownBuffer
from rollq.core.experiment_config import ExperimentConfig
from rollq.experiments import reports
from rollq.experiments.reports import Evaluation, History, Version
from rollq.transport import protocol
from rollq.transport.episodes import version_number
from rollq.transport.flow_control import Deadline

log = logging.getLogger(__name__)

T = TypeVar("T")
Versions = Version | str | Sequence[Version | str | None] | None
_VERSIONS_CACHED = 4096


def ids_of(version: Versions) -> list[str | None]:
    """With None for tokens whose weights are not known."""
    given: Sequence[Any] = (version or [None]) if isinstance(version, list | tuple) else [version]
    for one in given:
        if not isinstance(one, Version | str | None):
            raise InvalidInput(f"version takes episode.version or a version's id, not {brief(one)}")
    return list(dict.fromkeys(one.id if isinstance(one, Version) else one for one in given))


def check_step(step: Any) -> int:
    return check_int(step, "step", 0, 2**53)


def _config_in(buffer: Description) -> ExperimentConfig:
    if buffer.experiment_settings is None:
        raise InvalidInput(
            f"buffer {buffer.config.name!r} is not an experiment; an experiment needs a name of its own"
        )
    return ExperimentConfig.of(buffer.config, buffer.experiment_settings)


class Link:
    def __init__(self, declared: ExperimentConfig | str, session: Session) -> None:
        self.name = declared if isinstance(declared, str) else declared.name
        self.session = session
        self._declared = None if isinstance(declared, str) else declared
        self._config: ExperimentConfig | None = None
        self._versions: dict[str, Version] = {}

    @property
    def is_open(self) -> bool:
        return self._config is not None

    async def open(self, deadline: Deadline | None = None) -> ExperimentConfig:
        """The settings as they were at the first call, which declares the experiment if it is missing."""
        if self._config is None:
            wanted, deadline = self._declared, deadline or self.session.deadline()
            try:
                found = await self.session.describe(self.name, deadline)
            except UnknownBuffer:
                if wanted is None:
                    raise UnknownBuffer(
                        f"there is no experiment {self.name!r}; give its settings, or check the name"
                    ) from None
                await self.session.call(
                    self.name, "declare_experiment", {"config": wanted.model_dump()}, deadline
                )
                found = await self.session.describe(self.name, deadline)
            config = _config_in(found)
            if wanted is not None and (differences := config.compare(wanted)):
                log.warning(
                    "experiment %r keeps its stored settings (%s); change them with experiment.update",
                    self.name,
                    "; ".join(differences),
                )
            self._config = config
        return self._config

    async def call(
        self,
        verb: str,
        body: dict[str, Any],
        deadline: Deadline | None = None,
        parse: Parse = protocol.unpack_reply,
    ) -> Any:
        deadline = deadline or self.session.deadline()
        await self.open(deadline)
        return await self.session.call(self.name, verb, body, deadline, parse)

    async def change(self, verb: str, body: dict[str, Any], deadline: Deadline | None = None) -> Any:
        return await self.call(verb, body | {"request_id": new_id()}, deadline)

    async def config(self) -> ExperimentConfig:
        return _config_in(Description.from_wire(await self.call("describe", {})))

    async def update(self, changes: dict[str, Any]) -> ExperimentConfig:
        changes = (await self.open()).changed(changes).model_dump(include=set(changes))
        return _config_in(Description.from_wire(await self.change("update_experiment", {"changes": changes})))

    def remember(self, told: dict[str, Any]) -> Version:
        if len(self._versions) >= _VERSIONS_CACHED:
            self._versions = {}
        version = self._versions[told["id"]] = Version(told["step"], told["id"], told["weights"])
        return version

    async def version(self, identity: str) -> Version | None:
        if not isinstance(identity, str) or version_number(identity) is None:
            return None
        if known := self._versions.get(identity):
            return known
        told = (await self.call("version", {"id": identity}))["version"]
        return self.remember(told) if told else None

    def oldest_if_known(self, ids: Iterable[str | None], default: int) -> int | None:
        """The lowest step among these versions, if that takes no request."""
        steps = []
        for identity in ids:
            if identity is not None and identity not in self._versions:
                return None
            steps.append(default if identity is None else self._versions[identity].step)
        return min(steps)

    async def oldest(self, ids: Iterable[str | None], default: int) -> int:
        steps = []
        for identity in ids:
            if identity is None:
                steps.append(default)
            elif version := await self.version(identity):
                steps.append(version.step)
            else:
                raise InvalidInput(
                    f"the experiment {self.name!r} has no version with the id {brief(identity)}"
                )
        return min(steps)

    async def _rows(self, of: str, kind: type[T]) -> tuple[list[T], list[int]]:
        rows: list[T] = []
        after = 0
        while after is not None:
            page = await self.call("history", {"of": of, "after": after})
            rows, after = rows + [msgspec.convert(row, kind) for row in page["rows"]], page["after"]
        return rows, page["saved"]

    async def evaluations(self) -> list[Evaluation]:
        return [one for one in (await self._rows("evaluations", Evaluation))[0] if not one.cancelled]

    async def history(self) -> History:
        # In this order, an attempt that fails meanwhile is listed twice rather than not at all.
        attempts = (await self._rows("open", reports.UnstoredAttempt))[0]
        attempts += (await self._rows("failures", reports.UnstoredAttempt))[0]
        versions, saved = await self._rows("versions", reports.PublishedVersion)
        return History(
            versions,
            (await self._rows("rollbacks", reports.Rollback))[0],
            (await self._rows("evaluations", Evaluation))[0],
            (await self._rows("batches", reports.StepBatch))[0],
            sorted({one.id: one for one in attempts}.values(), key=lambda one: one.dealt_at),
            saved,
        )
