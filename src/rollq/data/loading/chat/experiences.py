"""Conversations to tokens and masks, and those to experiences."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import SourceRow, log, option
from rollq.data.loading.chat.dialect import SAMPLE_TOOLS, Dialect
from rollq.data.loading.chat.images import text_alone
from rollq.data.loading.chat.layouts import Dialogue, Layout
from rollq.data.loading.chat.messages import Messages, is_trained
from rollq.data.loading.chat.processor import Processor
from rollq.data.loading.chat.template import Template, another_template, open_tokenizer
from rollq.data.loading.chat.tokens import Tokenised, Tokenizer
from rollq.data.loading.chat.tracing import Traced, trace
from rollq.data.loading.chat.turns import Grammar, Turn
from rollq.items.eid import EID
from rollq.items.experience import Experience

_SIDES = ("chosen", "rejected")


class _Rendered(NamedTuple):
    traced: Traced
    learned: list[Turn]
    question: str
    """The text up to the end of the header of the first answer."""


class Chat:
    def __init__(
        self,
        layout: Layout,
        tokenizer: Any,
        source: str | None,
        variables: Mapping[str, Any],
        *,
        last_turn_only: bool,
    ) -> None:
        self.layout = layout
        self._last_turn_only = last_turn_only
        self._warn = functools.cache(log.warning)
        opened, processor, self._no_processor = open_tokenizer(tokenizer)
        self._tokenizer = Tokenizer(opened)
        self._processor = Processor(processor) if processor else None
        self.takes_images = bool(processor)
        # Where a model has both templates, only the tokenizer's may know tools, and only the other images.
        for_images = source or (self._processor.template if self._processor else None)
        for_text = source or (None if opened.chat_template else for_images)
        if not (for_text or opened.chat_template):
            raise InvalidInput(f"the tokenizer has no chat template; give one with {option('chat_template')}")
        for name in variables.keys() - {"today"}:
            if str(name) not in f"{for_text or opened.chat_template} {for_images}":
                log.warning("the chat template does not use the variable %s", brief(name))

        @functools.lru_cache(32)
        def study(own_variables: str, with_tools: bool, with_images: bool) -> tuple[Dialect, Grammar]:
            chosen = for_images if with_images else for_text
            given = {**variables, **json.loads(own_variables)}
            dialect = Dialect(
                Template.of(opened, chosen, given, SAMPLE_TOOLS if with_tools else None),
                with_tools=with_tools,
            )
            return dialect, Grammar(dialect)

        self._study = study

    def convert(self, row: SourceRow, number: int) -> Experience:
        dialogue = self.layout.read(row)
        if dialogue.images and not self._processor:
            raise InvalidInput(f"the row has images, and {self._no_processor}. {text_alone()}")
        fields = self._pair(dialogue) if dialogue.sides else self._example(dialogue)
        eid = EID(task=number, suffix=dialogue.suffix)
        return Experience(eid=eid, messages=dialogue.messages, tools=dialogue.tools, **fields)

    def _example(self, dialogue: Dialogue) -> dict[str, Any]:
        rendered = self._render(dialogue, [], dialogue.messages)
        tokens = self._tokenizer.encode(rendered.traced.text)
        mask = self._mask(rendered, tokens)
        if not (prompt_length := int(mask.argmax())):
            raise InvalidInput("the chat template begins with the assistant's tokens, so there is no prompt")
        cut, _ = tokens.span(prompt_length)
        ids, inputs = tokens.ids, None
        if dialogue.images and self._processor:
            ids, mask, inputs = self._processor.process(tokens, mask, dialogue.images, rendered.traced.pieces)
            prompt_length = int(mask.argmax())
        return {
            "tokens": np.array(ids, np.int32),
            "prompt_length": prompt_length,
            "action_mask": mask[prompt_length:],
            "multi_modal_inputs": inputs,
            "prompt_text": tokens.text[:cut],
            "response_text": tokens.text[cut:],
        }

    def _pair(self, dialogue: Dialogue) -> dict[str, Any]:
        """An answer is cut from the tokens of the whole: alone, it might get a "▁" before it."""
        chosen, rejected = (self._render(dialogue, dialogue.messages, side) for side in dialogue.sides)
        if chosen.question != rejected.question:
            raise InvalidInput(
                f"the chat template gives the two answers different prompts; {another_template()}"
            )
        one = self._tokenizer.encode(chosen.traced.text)
        other = self._tokenizer.encode(rejected.traced.text, like=one, shared=len(chosen.question))
        masks = self._mask(chosen, one), self._mask(rejected, other)
        cut = min(int(mask.argmax()) for mask in masks)
        if one.ids[:cut] != other.ids[:cut]:
            cut = next(at for at in range(cut) if one.ids[at] != other.ids[at])
        fields: dict[str, Any] = {
            "tokens": np.array(one.ids[:cut], np.int32),
            "prompt_text": one.text[: one.span(cut)[0]],
        }
        if dialogue.images and self._processor:
            answer = np.arange(len(one.ids)) >= cut
            whole = self._processor.process(one, answer, dialogue.images, chosen.traced.pieces)
            length = int(whole.mask.argmax())
            fields["tokens"] = np.array(whole.ids[:length], np.int32)
            fields["multi_modal_inputs"] = whole.inputs_up_to(length)
        for name, tokens, messages in zip(_SIDES, (one, other), dialogue.sides, strict=True):
            fields |= {name: np.array(tokens.ids[cut:], np.int32), f"{name}_messages": messages}
        if _has_context(one, masks[0], cut) or _has_context(other, masks[1], cut):
            fields["fields"] = {f"{name}_mask": mask[cut:] for name, mask in zip(_SIDES, masks, strict=True)}
        return fields

    def _render(self, dialogue: Dialogue, prompt: Messages, rest: Messages) -> _Rendered:
        """Only the assistant's turns among `rest` can be learned."""
        learned = [len(prompt) + index for index, message in enumerate(rest) if is_trained(message)]
        if not learned:
            raise InvalidInput("every turn of the assistant has the weight 0, so nothing would be learned")
        learned = learned[-1:] if self._last_turn_only else learned
        messages = [
            message if index in learned or not is_trained(message) else message | {"weight": 0}
            for index, message in enumerate(prompt + rest)
        ]
        variables = json.dumps(dialogue.variables, default=str) if dialogue.variables else "{}"
        dialect, grammar = self._study(variables, bool(dialogue.tools), bool(dialogue.images))
        placeholders = self._processor.placeholders if self._processor else []
        traced = trace(dialect, dialect.with_results_decoded(messages), dialogue.tools, placeholders)
        turns, missing_stop = grammar.find(traced, messages)
        first = next((turn.after_header for turn in turns if turn.message >= len(prompt)), 0)
        traced = traced._replace(text=traced.text + missing_stop)
        rendered = _Rendered(
            traced, [one for one in turns if one.message in learned], traced.text[:first].rstrip()
        )
        self._note_reasoning(rendered)
        return rendered

    def _mask(self, rendered: _Rendered, tokens: Tokenised) -> NDArray[np.bool_]:
        for start, end in self._tokenizer.unknown(tokens):
            for piece in rendered.traced.pieces:
                if piece.start <= start and end <= piece.end:
                    lost = brief(tokens.text[start:end].strip())
                    raise InvalidInput(
                        f"the tokenizer has no token for {lost} in message {piece.message + 1}"
                    )
        mask = np.zeros(len(tokens.ids), bool)
        for turn in rendered.learned:
            mask[tokens.between(turn.start, turn.end)] = True
        if not mask.any():
            raise InvalidInput("the chat template gives the assistant no tokens")
        return mask

    def _note_reasoning(self, rendered: _Rendered) -> None:
        if rendered.traced.lost_reasoning:
            self._warn("the chat template leaves out the reasoning of earlier turns, so it is not trained on")
        starts = {turn.message: turn.start for turn in reversed(rendered.learned)}
        thoughts = (piece for piece in rendered.traced.pieces if piece.kind.endswith("reasoning"))
        if any(piece.end <= starts.get(piece.message, 0) for piece in thoughts):
            self._warn(
                "thinking is turned off in the chat template, so reasoning is not trained on; turn it on "
                f"with its variable, as in {option('template_variables', {'enable_thinking': True})}"
            )

    def show(self, experience: Experience) -> str:
        text = self._bracketed(experience)
        return self._processor.shortened(text) if self._processor else text

    def _bracketed(self, experience: Experience) -> str:
        prompt, bracketed = experience.tokens.tolist(), self._tokenizer.bracketed
        if experience.chosen is None or experience.rejected is None:
            assert experience.action_mask is not None
            return bracketed(prompt, [False] * experience.prompt_length + experience.action_mask.tolist())
        shown = [bracketed(prompt, [False] * len(prompt))]
        for name, side in zip(_SIDES, (experience.chosen, experience.rejected), strict=True):
            mask = experience.fields.get(f"{name}_mask")
            marks = [True] * len(side) if mask is None else mask.tolist()
            shown.append(f"--- {name}\n{bracketed(side.tolist(), marks)}")
        return "\n".join(shown)


def _has_context(tokens: Tokenised, mask: NDArray[np.bool_], cut: int) -> bool:
    """Whether an answer holds anything but the assistant's own tokens and the line break behind them."""
    last = len(mask) - int(mask[::-1].argmax())
    return not mask[cut:last].all() or bool(tokens.text[tokens.span(last - 1)[1] :].strip())
