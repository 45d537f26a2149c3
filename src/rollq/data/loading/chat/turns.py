"""Finding what the assistant wrote: from the end of the generation prompt through the token that stops it.

Tracing has placed every piece of every message, so only the template's own text between two pieces is left to
divide. How a template opens and closes a turn is read from small sample conversations, once for each case.
"""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from rollq.core.errors import InvalidInput
from rollq.data.loading.chat.dialect import Dialect, sample_call
from rollq.data.loading.chat.messages import Message, Messages, role_of
from rollq.data.loading.chat.template import another_template
from rollq.data.loading.chat.tracing import Piece, Traced

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_THINK = re.compile(r"</?think>")
_CLOSED_THINKING = re.compile(r"</think>\s*\Z")


class Turn(NamedTuple):
    """A stretch of the text that the assistant wrote. A tool's result may cut one message into two."""

    message: int
    after_header: int
    start: int
    """Later than `after_header` where the generation prompt goes on, as with "<think>"."""
    end: int


class Turns(NamedTuple):
    found: list[Turn]
    missing_stop: str
    """What must follow the text, if the template ends a turn only by beginning the next."""


class _Opening(NamedTuple):
    header: str
    prompt: str
    """The header, and whatever else the generation prompt writes for the model."""


def _shared(*texts: str) -> str:
    """How all the texts begin, without half a tag."""
    length = len(os.path.commonprefix(texts))  # noqa: RUF071 (these are not paths)
    tags = (tag for text in texts for tag in _TAG.finditer(text))
    return texts[0][: min((tag.start() for tag in tags if tag.start() < length < tag.end()), default=length)]


def _last_word(text: str) -> str:
    words = text.split() or [""]
    return (_TAG.findall(words[-1]) or words)[-1]


def _sample(speaker: str, number: int) -> Message:
    text = f"zq{number}q"
    return sample_call(text) if speaker == "call" else {"role": speaker, "content": text}


def _find_start(text: str, previous: Piece, run: list[Piece], opening: _Opening) -> tuple[int, int] | None:
    first = run[0].start
    if (begins := text.find(opening.header.strip(), previous.end, first)) < 0:
        return None
    header, prompt = (one.lstrip() for one in opening)
    whole = text.startswith(header, begins, first)
    after_header = begins + len(header if whole else _shared(header, text[begins:first]))
    if text.startswith(prompt, begins, first):
        return after_header, begins + len(prompt)
    # With thinking turned off, the model is never asked to write what precedes "</think>".
    closed = _CLOSED_THINKING.search(prompt) if run[0].kind.endswith("reasoning") else None
    if closed and (found := text.find(closed[0], run[0].end, run[-1].start)) >= 0:
        return after_header, found + len(closed[0])
    return after_header, after_header


def _marked_parts(turn: Turn, marked: list[tuple[int, int]]) -> Iterator[Turn]:
    """Markers decide, unless they take in the header, which the model is given and never writes."""
    for start, end in marked:
        first = turn.start if start < turn.after_header else start
        if first < end and start < turn.end and end > turn.after_header:
            yield turn._replace(start=first, end=min(end, turn.end))


class Grammar:
    """How one template opens and closes the assistant's turns. A "speaker" is a role, or "call"."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._opening = functools.cache(self._learn_opening)
        self._stop = functools.cache(self._learn_stop)
        self._render = functools.cache(self._render_sample)

    def _render_sample(self, speakers: tuple[str, ...], ask: bool) -> str:
        messages = [_sample(speaker, number) for number, speaker in enumerate(speakers)]
        try:
            return self._dialect.render(messages, self._dialect.sample_tools, ask=ask)
        except InvalidInput:
            return ""

    def _after(self, before: tuple[str, ...], *more: str, ask: bool = False) -> str | None:
        """The template's text behind the last of `before`, up to the next message's."""
        _, found, rest = self._render(before + more, ask).partition(f"zq{len(before) - 1}q")
        return re.split(r"zq\d+q", rest)[0] if found else None

    def _learn_opening(self, previous: str, at_start: bool = False) -> _Opening | None:
        leads = (
            [("user", "call"), ("user", "assistant")]
            if role_of({"role": previous}) == "tool"
            else [("user", "assistant")]
        )
        for lead in (
            [()] if at_start or previous == "user" else [("user",)] if previous == "assistant" else leads
        ):
            before = (*lead, previous)
            gaps = [self._after(before, "assistant"), self._after(before, "assistant", "user", "assistant")]
            if written := [gap for gap in gaps if gap is not None]:
                break
        else:
            return None
        prompt = self._after(before, ask=True) or ""
        if prompt == self._after(before) or not _shared(prompt, *written).strip():
            # There is no generation prompt to go by, so all that stands before an answer is its header.
            prompt = prompt if prompt.startswith(written[0].rstrip()) else _shared(*written).rstrip(" ")
        header = _THINK.split(_shared(prompt, *written))[0]
        # What precedes the first tag may differ from turn to turn, as the id of a call does.
        skip = tag.start() if (tag := _TAG.search(header)) else 0
        return _Opening(header[skip:], prompt[skip:])

    def _closing(self, speaker: str) -> str:
        """What follows the assistant's last piece when nobody speaks after it."""
        closing = self._after(("user", speaker)) or ""
        opening = self._opening("user")
        # Some templates end with a generation prompt, asked for or not.
        unasked = _TAG.sub("", opening.prompt, count=1) if opening else ""
        return closing.removesuffix(unasked) if unasked.strip() else closing

    def _learn_stop(self, speaker: str, following: str | None) -> str:
        """The tag or word with which the model ends its turn. Empty if there is none."""
        closing, plain = self._closing(speaker), self._closing("assistant")
        if following is None and plain.strip():
            return _last_word(closing)
        following = following or ("tool" if speaker == "call" else "user")
        if (gap := self._after(("user", speaker), following)) is None:
            return _last_word(closing)
        shared = _shared(closing, gap)
        # The last turn may end with a token of its own, or a turn may end only where the next begins.
        differs = not _shared(plain, self._after(("user", "assistant"), "user") or "").strip()
        if following == "assistant" and not plain.strip():
            return ""
        if differs and (closing[len(shared) :].strip() or not plain.strip()):
            return tag[0] if (tag := _TAG.match(gap[len(shared) :].lstrip())) else ""
        return _last_word(shared)

    @functools.cached_property
    def _rewrites_prompt(self) -> bool:
        """Whether the text before a question depends on its being answered, so that no model is asked it."""
        texts = self._render(("user",), True), self._render(("user", "assistant"), False)
        return all(texts) and len({text.partition("zq0q")[0] for text in texts}) > 1

    def find(self, traced: Traced, messages: Messages) -> Turns:
        by_markers = self._dialect.template.has_markers
        if not by_markers and self._rewrites_prompt:
            raise InvalidInput(
                "the chat template rewrites earlier turns when one is added, so the model would be trained "
                f"on a prompt that it is never given; {another_template()}"
            )
        text = traced.text
        runs = [list(run) for _, run in itertools.groupby(traced.pieces, lambda piece: piece.message)]
        turns: list[Turn] = []
        missing_stop = ""
        for number, run in enumerate(runs):
            index = run[0].message
            if messages[index]["role"] != "assistant":
                continue
            previous = runs[number - 1][-1] if number else Piece(0, 0, 0, "text")
            floor = turns[-1].end if turns else 0
            opening = self._opening(messages[previous.message]["role"], number == 1) if number else None
            starts = _find_start(text, previous, run, opening) if opening else None
            if number + 1 < len(runs):
                following, limit = messages[runs[number + 1][0].message]["role"], runs[number + 1][0].start
                end = self._find_end(text, run[-1], messages[index], following, limit)
            else:
                following, limit = "", len(text)
                end, missing_stop = self._find_last_end(text, run[-1])
            if not by_markers and (starts is None or end is None):
                raise InvalidInput(
                    f"the chat template does not {'end' if starts else 'begin'} message {index + 1} like "
                    f"the assistant's other turns, so its tokens cannot be found; {another_template()} that "
                    "marks them with {% generation %}"
                )
            after_header, start = (max(one, floor) for one in starts or (previous.end, previous.end))
            # Between two turns of the assistant, only the stop tells the markers of one from the other's.
            if end is None or (by_markers and following != "assistant"):
                end = limit
            elif by_markers:
                end = limit - len(text[end:limit].lstrip())
            turns.append(Turn(index, after_header, start, end))
        if by_markers:
            return Turns([part for turn in turns for part in _marked_parts(turn, traced.marked)], "")
        return Turns(turns, missing_stop)

    def _find_end(self, text: str, last: Piece, message: Message, following: str, limit: int) -> int | None:
        if not (stop := self._stop("call" if last.kind == "call" else "assistant", following)):
            # Without a stop, the end of a call's arguments cannot be told from what follows.
            return None if last.kind == "call" else last.end
        end = last.end
        arguments = message["tool_calls"][-1]["function"]["arguments"] if last.kind == "call" else ""
        for _ in range(1 + json.dumps(arguments, ensure_ascii=False, default=str).count(stop)):
            if (found := text.find(stop, end, limit)) < 0:
                return last.end if following == "assistant" and last.kind != "call" else None
            end = found + len(stop)
        return end

    def _find_last_end(self, text: str, last: Piece) -> tuple[int, str]:
        speaker = "call" if last.kind == "call" else "assistant"
        stop = self._stop(speaker, None)
        if not self._closing("assistant").strip():
            return len(text if stop else text.rstrip()) + len(stop), stop
        found = text.rfind(stop, last.end)
        return found + len(stop) if stop and found >= 0 else len(text.rstrip()), ""
