"""Conversations to tokens by a tokenizer's chat template, and finding the assistant's part in them."""

import os
import re
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollq.core.errors import InvalidInput
from rollq.data.common import need

Messages = list[dict[str, Any]]
Tools = list[Any] | None

_ANOTHER = "give another with --chat-template"


def shared_length(*texts: str) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071 (these are not paths)


class Template:
    def __init__(self, tokenizer: Any, source: str | None) -> None:
        need("jinja2", "tokenising")
        if isinstance(tokenizer, str | os.PathLike):
            loader, name = need("transformers", "tokenising").AutoTokenizer, os.fspath(tokenizer)
            try:
                tokenizer = loader.from_pretrained(name, trust_remote_code=False)
            except Exception as error:  # The library passes on the errors of many others.
                raise InvalidInput(f"cannot load the tokenizer {name!r}: {error}") from error
        if not getattr(tokenizer, "is_fast", False):
            raise InvalidInput("tokenizer must be a name, a folder or a fast tokenizer of transformers")
        if not (source or tokenizer.chat_template):
            raise InvalidInput("the tokenizer has no chat template; give one with --chat-template")
        self._tokenizer = tokenizer
        self._source = source

    def _apply(self, messages: Messages, tools: Tools, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._source, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidInput(f"the chat template refuses the conversation: {error}") from error

    def render(self, messages: Messages, tools: Tools, *, ask: bool = False) -> str:
        """With `ask`, the text ends where the assistant would start to write."""
        return str(self._apply(messages, tools, tokenize=False, add_generation_prompt=ask))

    def render_all(self, messages: Messages, tools: Tools) -> str:
        """Like `render`, but refuse to train on a text from which the template left the tools out."""
        text = self.render(messages, tools)
        if tools and self._renders_as(text, messages, None):
            raise InvalidInput(
                f"the row has tools, and the chat template ignores them; {_ANOTHER}, "
                "or leave them out with --column tools="
            )
        without_calls = [{key: one[key] for key in one if key != "tool_calls"} for one in messages]
        if without_calls != messages and self._renders_as(text, without_calls, tools):
            raise InvalidInput(f"the row has tool calls, and the chat template ignores them; {_ANOTHER}")
        return text

    def _renders_as(self, text: str, messages: Messages, tools: Tools) -> bool:
        try:
            return self.render(messages, tools) == text
        except InvalidInput:
            return False

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_with_mask(
        self, text: str, messages: Messages, tools: Tools
    ) -> tuple[list[int], NDArray[np.bool_], int]:
        """A rendered conversation's tokens, the assistant's mask, and the character at which it begins."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        mask = np.zeros(len(starts), bool)
        if re.search(r"\{%-?\s*generation\s*-?%\}", self._tokenizer.get_chat_template(self._source, tools)):
            marked = self._apply(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
            mask[:] = marked["assistant_masks"]
        else:
            for index, message in enumerate(messages):
                if message["role"] == "assistant":
                    start, end = self._find_turn(text, messages[: index + 1], tools)
                    mask |= (starts < end) & ((ends > start) | (starts >= start))
        if not mask.any():
            raise InvalidInput("the chat template gives the assistant no tokens")
        return list(encoded["input_ids"]), mask, int(starts[mask.argmax()])

    def _find_turn(self, text: str, messages: Messages, tools: Tools) -> tuple[int, int]:
        """Where in `text` the last of `messages` lies: after its header, up to the token that ends it."""
        before = self.render(messages[:-1], tools)
        asked = self.render(messages[:-1], tools, ask=True)
        start = shared_length(asked, text)
        if start >= shared_length(asked, before):
            through = self.render(messages, tools).rstrip()
            if text.startswith(through):
                return start, len(through)
            # Templates of reasoning models write a turn differently once it is no longer the last.
            if self._end_of_turn and (end := text.find(self._end_of_turn, start)) >= 0:
                return start, end + len(self._end_of_turn)
        raise InvalidInput(
            f"the chat template rewrites earlier turns, so the tokens of message {len(messages)} cannot be "
            f"found; {_ANOTHER} that marks them with {{% generation %}}"
        )

    @cached_property
    def _end_of_turn(self) -> str | None:
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        closing = self.render(probe, None).partition("\ue000")[2]
        added = self._tokenizer.added_tokens_decoder
        return next((added[token].content for token in self.encode(closing) if token in added), None)
