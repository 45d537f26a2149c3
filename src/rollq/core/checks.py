"""Validation shared by clients and workers, with messages that name the cause."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_ID_BYTES, MAX_INT, MAX_NAME_LENGTH, MIN_INT

_NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}")


def brief(value: object) -> str:
    """A repr that is safe to put in an error, however large the value."""
    text = repr(value[:80] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def check_name(name: object, what: str = "buffer name") -> str:
    """Refuse anything that could change the meaning of a NATS subject."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{what} {brief(name)} must be 1 to {MAX_NAME_LENGTH} ASCII letters, digits, '_' or '-'"
        )
    return name


def check_text(text: object, what: str = "text", limit: int = MAX_ID_BYTES) -> str:
    """Refuse what SQL cannot store or index. Applies to ids; text inside payloads may hold NUL."""
    if not isinstance(text, str):
        raise InvalidInput(f"{what} must be a string, not {type(text).__name__}")
    if "\0" in text:
        raise InvalidInput(f"{what} {brief(text)} contains NUL")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} {brief(text)} contains a lone surrogate") from None
    if size > limit:
        raise InvalidInput(f"{what} {brief(text)} has {size} bytes; the limit is {limit}")
    return text


def check_id(text: object, what: str = "id", limit: int = MAX_ID_BYTES) -> str:
    if text == "":
        raise InvalidInput(f"{what} must not be empty")
    return check_text(text, what, limit)


def check_field_name(name: object) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise InvalidInput(
            f"the field name {brief(name)} must be 1 to {MAX_NAME_LENGTH} printable characters"
        )
    return name


def check_int(value: Any, what: str, low: int = MIN_INT, high: int = MAX_INT) -> int:
    """Accept any integer type, such as numpy's, but no bool or float."""
    try:
        number: int = value.__index__()
    except (AttributeError, TypeError):
        raise InvalidInput(f"{what} must be an integer, not {brief(value)}") from None
    if isinstance(value, bool) or not low <= number <= high:
        raise InvalidInput(f"{what} must be an integer from {low} to {high}, not {brief(value)}")
    return number


def check_number(value: Any, what: str) -> float:
    """Accept any real scalar, such as numpy's or torch's, but no text."""
    if not isinstance(value, str | bytes):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise InvalidInput(f"{what} must be a number, not {brief(value)}")


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(word)[:80], names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names) or 'nothing'}"


def explain(error: ValidationError, model: type[BaseModel], what: str) -> InvalidInput:
    """Reword a validation error. Values are left out, because settings hold passwords."""
    problems = []
    for problem in error.errors(include_input=False, include_url=False)[:5]:
        place = ".".join(str(step)[:80] for step in problem["loc"])
        if problem["type"] == "extra_forbidden":
            problems.append(f"unknown key {place!r}; {suggest(place, model.model_fields)}")
        else:
            cause = problem["msg"].removeprefix("Value error, ")
            problems.append(f"{place}: {cause}" if place else cause)
    return InvalidInput(f"invalid {what}: {'; '.join(problems)}")


# Before 2.10, pydantic warns of any field whose name starts with "model_".
class Checked(BaseModel, extra="forbid", frozen=True, protected_namespaces=()):
    """A model whose constructor raises `InvalidInput`."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise explain(error, type(self), type(self).__name__) from None


Name = Annotated[str, AfterValidator(check_name)]
FieldName = Annotated[str, AfterValidator(check_field_name)]
Text = Annotated[str, AfterValidator(check_text)]
Id = Annotated[str, AfterValidator(check_id)]
Int64 = Annotated[int, Field(ge=MIN_INT, le=MAX_INT)]
Count = Annotated[int, Field(ge=0, le=MAX_INT)]
Positive = Annotated[int, Field(ge=1, le=MAX_INT)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
