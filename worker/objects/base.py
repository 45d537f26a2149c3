"""What a worker needs of a payload store. A failure is `Transient`, and names the store."""

import abc
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal

from rollq.core.packing import Bytes
from rollq.transport.protocol import Transient


class Refused(Transient):
    """The store answered, with no. At a worker's start that means a wrong setting rather than an outage."""


class ObjectStore(abc.ABC):
    label: str
    """Names the store in logs and errors."""
    folder: str | None = None
    headers: Mapping[str, str] = {}
    """What a client must send with each put."""

    @abc.abstractmethod
    async def marker(self) -> str:
        """Empty if there is none."""

    @abc.abstractmethod
    async def mark(self, marker: str) -> None:
        """Write the marker, unless there is one."""

    @abc.abstractmethod
    async def addresses(
        self, method: Literal["GET", "PUT"], names: list[str], seconds: float
    ) -> Sequence[str]:
        """By which a client can do that to these objects for that long."""

    @abc.abstractmethod
    async def sizes(self, names: Sequence[str]) -> list[int | None]:
        """None for an object that is missing."""

    @abc.abstractmethod
    async def read(self, ranges: Sequence[tuple[str, int, int]]) -> list[Bytes]:
        """As much of each range as there is: nothing, of an object that is missing."""

    @abc.abstractmethod
    async def delete(self, names: Sequence[str]) -> dict[str, str]:
        """Returns those that stay, each with the reason. One that is missing counts as deleted."""

    @abc.abstractmethod
    def names(self) -> AsyncIterator[list[str]]:
        """All that the store holds, a page at a time."""
