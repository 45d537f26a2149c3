"""Proving that everything in a conversation reached its text, once and as itself.

Searching the text for a turn proves little, since "4" is in many places. So the conversation is rendered a
second time with a tracer, a word that occurs nowhere else, inside each of its pieces. Without the tracers,
that text must equal the first. Each tracer then says where its piece must stand, and there it is compared.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import option
from rollq.data.loading.chat.dialect import Dialect
from rollq.data.loading.chat.messages import (
    REASONING,
    VERBATIM_KEYS,
    Message,
    Messages,
    Tools,
    as_text,
    image_parts,
    is_trained,
    role_of,
)
from rollq.data.loading.chat.template import another_template

Kind = Literal["text", "reasoning", "inline reasoning", "call", "result", "object", "tool", "marker", "image"]

_INLINE_REASONING = re.compile(r"(\s*(?:<think>)?)(.*?)(</think>)(.*)", re.DOTALL)
# Templates look for tags and commands in a text, so a tracer goes between words, or behind an opening tag.
_SEAM = re.compile(r"\S\s+(?=\S)|\A<[^<>\s]*>(?=\S)")
_AS_IT_IS: list[Callable[[str], str]] = [str]
_IN_JSON: list[Callable[[str], str]] = [
    str,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1],
]


class Piece(NamedTuple):
    """Where something of a message stands in the text. For a call, that is its name."""

    start: int
    end: int
    message: int
    kind: Kind


class Traced(NamedTuple):
    text: str
    pieces: list[Piece]
    """In the order of the text."""
    marked: list[tuple[int, int]]
    """The template's `generation` blocks."""
    lost_reasoning: bool
    """The template left out the reasoning of an earlier turn, as it does when the model is used."""


@dataclass
class _Tracer:
    message: int
    kind: Kind
    before: str
    after: str
    positions: list[int] = field(default_factory=list)


class _Tracing:
    def __init__(self, dialect: Dialect, text: str) -> None:
        self._dialect = dialect
        self._stem = "zq"
        while self._stem in text:
            self._stem += "x"
        self.tracers = [_Tracer(-1, "marker", "", "") for _ in range(2)]
        self.marks = self._word(0), self._word(1)

    def _word(self, number: int) -> str:
        return f"{self._stem}{number}q"

    def _inside(self, text: str, message: int, kind: Kind) -> str:
        core = text.strip()
        seam = None if kind in ("call", "tool") else _SEAM.search(core)
        cut = seam.end() if seam else len(core)
        self.tracers.append(_Tracer(message, kind, core[:cut], core[cut:]))
        cut += len(text) - len(text.lstrip())
        return text[:cut] + self._word(len(self.tracers) - 1) + text[cut:]

    def _if_any(self, text: str, message: int, kind: Kind) -> str:
        return self._inside(text, message, kind) if text.strip() else text

    def _named(self, holder: dict[str, Any], message: int, kind: Kind) -> dict[str, Any]:
        if not isinstance(function := holder.get("function"), dict):
            return holder | {"type": self._inside(str(holder.get("type", "")), message, kind)}
        name = self._inside(str(function.get("name", "")), message, kind)
        return holder | {"function": function | {"name": name}}

    def tools(self, tools: Tools) -> Tools:
        return tools and [self._named(tool, -1, "tool") for tool in tools]

    def message(self, given: Message, index: int) -> Message:
        message, content, role, known = dict(given), given["content"], role_of(given), len(self.tracers)
        if image_parts(given):
            parts = [
                part | {"text": self._if_any(part["text"], index, "text")} if "text" in part else part
                for part in content
            ]
            return message | {"content": parts}
        if not isinstance(content, str):
            content = json.dumps(content, ensure_ascii=False, default=str)
            if self._dialect.encodes_results:
                self.tracers.append(_Tracer(index, "object", "", content))
                return message | {"content": self._word(known)}
        if REASONING in message:
            message[REASONING] = self._if_any(message[REASONING], index, "reasoning")
        if role == "assistant" and "</think>" in content and (inline := _INLINE_REASONING.match(content)):
            reasoning = self._if_any(inline[2], index, "inline reasoning")
            content = inline[1] + reasoning + inline[3] + self._if_any(inline[4], index, "text")
        else:
            content = self._if_any(content, index, "result" if role == "tool" else "text")
        if "tool_calls" in message:
            message["tool_calls"] = [self._named(call, index, "call") for call in message["tool_calls"]]
        for key in message.keys() & VERBATIM_KEYS:
            message[key] = self._if_any(as_text(message[key], key), index, "text")
        # An empty turn still has a place, unless it is a system prompt, which then says that there is none.
        if role != "system" and len(self.tracers) == known:
            content += self._inside("", index, "text")
        return message | {"content": content}

    def remove(self, text: str) -> str:
        """The text without tracers, each of which is told where it stood."""
        for number, tracer in enumerate(self.tracers):
            if tracer.kind == "object":
                text = text.replace(f'"{self._word(number)}"', self._word(number) + tracer.after)
        parts = re.split(rf"{self._stem}(\d+)q", text)
        position = 0
        for before, found in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            self.tracers[int(found)].positions.append(position)
        return "".join(parts[::2])


def trace(dialect: Dialect, messages: Messages, tools: Tools, placeholders: Sequence[str] = ()) -> Traced:
    """`placeholders` are the tokens that may stand for an image."""
    text = dialect.render(messages, tools)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end]
        raise InvalidInput(
            f"{brief(near)} ends with a lone surrogate, which is half of a character"
        ) from None
    tracing = _Tracing(dialect, text)
    with_tracers = [tracing.message(message, index) for index, message in enumerate(messages)]
    again = tracing.remove(dialect.render(with_tracers, tracing.tools(tools), marks=tracing.marks))
    opens, closes, *tracers = tracing.tracers

    pieces, lost_reasoning = [], False
    for tracer in tracers:
        if not tracer.positions and _may_be_left_out(dialect, tracer, messages):
            lost_reasoning = True
        elif not tracer.positions:
            raise _missing(tracer, messages)
        # Tools and calls are named again in results and in lists of recipients.
        elif len(tracer.positions) > 1 and tracer.kind not in ("call", "tool"):
            raise _objection(f"repeats {_describe(tracer, messages)}")
        elif tracer.kind != "tool":
            pieces.append(_compare(again, tracer, messages))
    if again != text:
        differs = next(
            (at for at, pair in enumerate(zip(again, text, strict=False)) if pair[0] != pair[1]), len(text)
        )
        nearest = min(pieces, key=lambda piece: max(piece.start - differs, differs - piece.end))
        raise _objection(f"does not keep message {nearest.message + 1} as it is")
    pieces = sorted(pieces + _images(text, messages, placeholders))
    _check_arguments(text, pieces, messages)
    return Traced(text, pieces, list(zip(opens.positions, closes.positions, strict=False)), lost_reasoning)


def _images(text: str, messages: Messages, placeholders: Sequence[str]) -> list[Piece]:
    """An image can hold no tracer, so its placeholders are counted."""
    owners = [index for index, message in enumerate(messages) for _ in image_parts(message)]
    found = list(re.finditer("|".join(map(re.escape, placeholders)), text)) if placeholders else []
    if len(found) > len(owners):
        raise InvalidInput(f"the text has {len(found)} of the token {found[0][0]}, for {len(owners)} images")
    if len(found) < len(owners):
        raise _objection("leaves out an image")
    return [Piece(one.start(), one.end(), owner, "image") for one, owner in zip(found, owners, strict=True)]


def _may_be_left_out(dialect: Dialect, tracer: _Tracer, messages: Messages) -> bool:
    """A template that shows reasoning may still drop that of earlier turns, since the model never sees it."""
    if not tracer.kind.endswith("reasoning"):
        return False
    if not is_trained(messages[tracer.message]):
        return True
    shown = bool(dialect.reasoning_key) if tracer.kind == "reasoning" else dialect.shows_inline_reasoning
    return shown and tracer.message < len(messages) - 1


def _compare(text: str, tracer: _Tracer, messages: Messages) -> Piece:
    position = tracer.positions[0]
    for spell in _IN_JSON if tracer.kind in ("result", "call") else _AS_IT_IS:
        before, after = spell(tracer.before), spell(tracer.after)
        if text.endswith(before, 0, position) and text.startswith(after, position):
            return Piece(position - len(before), position + len(after), tracer.message, tracer.kind)
    raise _objection(f"changes {_describe(tracer, messages)}")


def _check_arguments(text: str, pieces: list[Piece], messages: Messages) -> None:
    """Each template has its own notation for arguments, so only their keys and values are looked for."""
    calls = {index: iter(message.get("tool_calls", ())) for index, message in enumerate(messages)}
    for number, piece in enumerate(pieces):
        if piece.kind == "call":
            start = pieces[number - 1].end if number else 0
            end = pieces[number + 1].start if number + 1 < len(pieces) else len(text)
            written, function = text[start:end], next(calls[piece.message])["function"]
            for leaf in _leaves(function["arguments"]):
                if not any(spell(leaf) in written for spell in _IN_JSON) and not all(
                    word in written for word in re.findall(r"\w+", leaf)
                ):
                    raise _objection(
                        f"leaves {brief(leaf)} out of the arguments of {brief(function['name'])} "
                        f"in message {piece.message + 1}"
                    )


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for element in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _leaves(element)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _describe(tracer: _Tracer, messages: Messages) -> str:
    whole = f"message {tracer.message + 1} (role {brief(messages[tracer.message]['role'])})"
    if tracer.kind == "call":
        return f"the call of {brief(tracer.before)} in {whole}"
    return f"the reasoning of {whole}" if tracer.kind.endswith("reasoning") else f"the text of {whole}"


def _objection(what: str) -> InvalidInput:
    return InvalidInput(f"the chat template {what}; {another_template()}")


def _missing(tracer: _Tracer, messages: Messages) -> InvalidInput:
    if tracer.kind == "tool":
        return InvalidInput(
            f"the row has tools, and the chat template ignores them (it lacks {brief(tracer.before)}); "
            f"{another_template()}, or leave them out with {option('columns', {'tools': ''})}"
        )
    error = _objection(f"leaves out {_describe(tracer, messages)}")
    if tracer.kind == "call":
        return InvalidInput(f"the row has tool calls, and the chat template ignores one: {error}")
    if tracer.kind == "reasoning":
        return InvalidInput(f"{error}, or leave reasoning out with {option('columns', {'reasoning': ''})}")
    return error
