"""Sending a client to another process, such as a Ray actor, as the arguments that it was made with."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollq.core.errors import InvalidInput
from rollq.transport.settings import ConnectionSettings


@dataclass(frozen=True)
class _Construction:
    constructor: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attributes: frozenset[str]
    """What the constructor set, and so will set again."""


class PicklesAsSettings:
    """Remembers the call of the constructor that takes the connection options, and repeats it on loading."""

    _construction: _Construction | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        parameters = getattr(vars(cls).get("__init__"), "__annotations__", ())
        # A user's subclass has a constructor of its own, which may take anything and need not run again.
        if cls.__module__.startswith("rollq.") and "connection" in parameters:
            cls.__init__ = _remembering(vars(cls)["__init__"])  # type: ignore[method-assign]

    def _in_use(self) -> bool:
        """Whether it holds state that a copy would lack."""
        raise NotImplementedError

    def __getstate__(self) -> tuple[_Construction, dict[str, Any]]:
        made = self._construction
        if made is None or self._in_use():
            raise InvalidInput(
                f"this {type(self).__name__} is in use, so it cannot be sent to another process; "
                "send it before its first use, or create one there"
            )
        return made, {name: value for name, value in vars(self).items() if name not in made.attributes}

    def __setstate__(self, state: tuple[_Construction, dict[str, Any]]) -> None:
        made, added = state
        vars(self).update(added)
        made.constructor(self, *made.args, **made.kwargs)


def _remembering(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(self: PicklesAsSettings, /, *args: Any, **kwargs: Any) -> None:
        # An iterator could not be gone through a second time.
        kwargs = {name: list(one) if isinstance(one, Iterator) else one for name, one in kwargs.items()}
        before = set(vars(self))
        constructor(self, *args, **kwargs)
        attributes = frozenset(vars(self).keys() - before | {"_construction"})
        self._construction = _Construction(construct, args, kwargs | _connection(kwargs), attributes)

    return construct


def _connection(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The connection options, with those from `ROLLQ_*` variables, which the other process may not have."""
    settings = ConnectionSettings.load(**{name: kwargs.get(name) for name in ConnectionSettings.model_fields})
    return dict(settings)
