"""The names that rollq offers. As a script under a release, it prints those that the given pages mention."""

import contextlib
import inspect
import re
import sys
from pathlib import Path

import rollq
from rollq.core.filters import Filters
from rollq.worker.settings import ServeSettings


def offered():
    yield from (f"filter {name}" for name in Filters.model_fields)
    yield from (f"setting {name}" for name in ServeSettings.model_fields)
    for name in rollq.__all__:
        value = getattr(rollq, name)
        yield name
        if not inspect.isclass(value):
            yield from _parameters(name, value)
        elif issubclass(value, rollq.RollqError):
            yield f"{name}: {value.code}"
        else:
            yield from _members(name, value)


def _members(name, kind):
    # Users are given these, and never construct one.
    if not name.endswith(("Batch", "Slot", "Service", "Stats", "Info", "Receipt", "Result", "SetAside")):
        yield from _parameters(name, kind)
    for base in kind.__mro__:
        if base.__module__.startswith("rollq"):
            for member in {*vars(base), *inspect.get_annotations(base)}:
                if not member.startswith("_") and member != "delivered":
                    yield f"{name}.{member}"
                    if inspect.isfunction(method := vars(base).get(member)):
                        yield from _parameters(f"{name}.{member}", method)


def _parameters(name, function):
    with contextlib.suppress(ValueError):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                yield f"{name}({parameter.name})"


if __name__ == "__main__":
    code = re.findall(r"`([^`\n]+)`", "".join(Path(page).read_text() for page in sys.argv[1:]))
    mentioned = set(re.findall(r"\w+", " ".join(code)))
    print(*sorted({name for name in offered() if mentioned >= set(re.findall(r"\w+", name)[-1:])}), sep="\n")
