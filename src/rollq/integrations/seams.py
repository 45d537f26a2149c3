"""Refusing a framework that is not the one an adapter was written for."""

import inspect
import pkgutil
from collections.abc import Mapping
from types import ModuleType


def require(framework: ModuleType, series: str, seams: Mapping[str, str]) -> None:
    """Raise ImportError unless the framework is of this release series and has all the seams.

    An adapter overrides private names. If one had moved, training would go on without it, and be wrong.

    Args:
        series: Such as "1.20".
        seams: For each "module:qualified.name", the parameters that it begins with, joined by spaces.
    """
    name, version = framework.__name__, framework.__version__
    supported = f"rollq supports {name} {series}.x"
    if not f"{version}.".startswith(f"{series}."):
        raise ImportError(f"{supported}, and {version} is installed")
    for path, parameters in seams.items():
        try:
            seam = pkgutil.resolve_name(path)
        except (AttributeError, ModuleNotFoundError) as error:
            # A module that the framework itself misses is another matter.
            if isinstance(error, ModuleNotFoundError) and not path.startswith(str(error.name)):
                raise
            raise ImportError(f"{supported} as released, and this {version} has no {path}") from None
        if (wanted := parameters.split()) and wanted != [*inspect.signature(seam).parameters][: len(wanted)]:
            raise ImportError(
                f"{supported} as released, and in this {version} {path} does not take ({', '.join(wanted)})"
            )
