"""A tokenizer's chat template, made to give the same text on every day."""

import datetime
import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import need, option
from rollq.data.loading.chat.messages import Messages, Tools

# The day that Llama's templates print when they have no clock.
FIXED_DAY = "2024-07-26"
_MARKER = re.compile(r"\{%([-+]?)\s*generation\s*([-+]?)%\}")
_END_MARKER = re.compile(r"\{%([-+]?)\s*endgeneration\s*([-+]?)%\}")


def another_template() -> str:
    return f"give another with {option('chat_template')}"


class Opened(NamedTuple):
    tokenizer: Any
    processor: Any
    """None unless it takes images."""
    no_processor: str
    """Why there is none."""


def open_tokenizer(given: Any) -> Opened:
    """Takes a model's name or folder, a tokenizer or a processor."""
    need("jinja2", "tokenising")
    cause = f"{option('tokenizer')} is not a vision model's name, folder or processor"
    if isinstance(given, str | os.PathLike):
        transformers, name = need("transformers", "tokenising"), os.fspath(given)
        try:
            # For a model of text, this is its tokenizer.
            given = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # Text loads without what a processor may need, such as torchvision.
            given, cause = None, f"the processor of {name!r} cannot be loaded: {error}"
        try:
            if not hasattr(getattr(given, "tokenizer", given), "is_fast"):
                given = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The library passes on the errors of many others.
            raise InvalidInput(f"cannot load the tokenizer {name!r}: {error}") from error
    processor = given if hasattr(given, "image_processor") else None
    tokenizer = given if hasattr(given, "is_fast") else getattr(given, "tokenizer", None)
    if not getattr(tokenizer, "is_fast", False):
        raise InvalidInput("tokenizer must be a name, a folder, or a fast tokenizer or processor")
    return Opened(tokenizer, processor, cause)


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    source: str
    variables: Mapping[str, Any]
    has_markers: bool

    @classmethod
    def of(cls, tokenizer: Any, source: str | None, variables: Mapping[str, Any], tools: Tools) -> "Template":
        """Some tokenizers have a second template for conversations with tools."""
        reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        for name in variables:
            if name in reserved or not str(name).isidentifier():
                raise InvalidInput(f"{brief(name)} cannot be set as a variable of the chat template")
        try:
            text = tokenizer.get_chat_template(source, tools)
        except ValueError as error:
            raise InvalidInput(f"{error} Name one with {option('chat_template')}") from None
        text, markers = _show_markers(_stop_clock(text, variables.get("today", FIXED_DAY)))
        return cls(tokenizer, text, variables, has_markers=bool(markers))

    def render(
        self, messages: Messages, tools: Tools, *, ask: bool = False, marks: tuple[str, str] = ("", "")
    ) -> str:
        """With `ask`, the text ends where the assistant would start to write.

        `marks` are printed at the start and the end of each `{% generation %}` block.
        """
        variables = {**self.variables, "rollq_generation": marks[0], "rollq_endgeneration": marks[1]}
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=ask,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidInput(f"the chat template refuses the conversation: {error}") from error
        return str(text)


def _show_markers(source: str) -> tuple[str, int]:
    """Turn each `generation` block into a plain one that prints where it begins and ends.

    transformers finds them only by tokenising, and misplaces those inside a macro.
    """
    opened, count = _MARKER.subn(r"{%\1 with %}{{ rollq_generation }}{% if 0 %}{% endif \2%}", source)
    return _END_MARKER.sub(r"{%\1 if 0 %}{% endif %}{{ rollq_endgeneration }}{% endwith \2%}", opened), count


def _stop_clock(source: str, today: Any) -> str:
    """Shadow `strftime_now` with a macro, since transformers lets no function into a template."""
    if "strftime_now" not in source:
        return source
    try:
        day = datetime.datetime.fromisoformat(str(today))
    except ValueError:
        raise InvalidInput(
            f"the variable 'today' must be a date such as {FIXED_DAY}, not {brief(today)}"
        ) from None
    codes = sorted(set(re.findall(r"%-?[aAbBcCdDeFGHIjmMpRSTuUVwWxXyYzZ]", source)))
    filters = "".join(f" | replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
