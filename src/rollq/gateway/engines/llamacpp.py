"""llama.cpp's server.

Its chat route returns no prompt ids, and puts every tool call under a grammar. So a turn is made of its
steps: apply the template, tokenise, complete, and have the chat route only parse the finished text.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from rollq.gateway.chat import Chat, Json, Reply, ToolCall
from rollq.gateway.engines.dialect import CHAT_ROUTE, PLAIN_SAMPLING, Dialect, Message, Sample, usable
from rollq.gateway.engines.ids import require_ids
from rollq.gateway.engines.link import Erred
from rollq.gateway.errors import Refusal, uncapturable

# Every setting that the server's command line could have given another default.
_SAMPLING = PLAIN_SAMPLING | {
    "samplers": ["temperature"],
    "top_k": 0,
    "repeat_penalty": 1.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
    "logit_bias": [],
    "ignore_eos": False,
    "grammar": "",
    "seed": -1,
    "backend_sampling": False,
    "post_sampling_probs": True,
    "return_tokens": True,
}
_THINK, _THOUGHT = "<think>", "</think>"


class _Prompt(Struct):
    prompt: str


class _Tokens(Struct):
    tokens: list[int]


class _Text(Struct):
    content: str


class _Candidate(Struct):
    id: int
    prob: float | None = None

    @property
    def logprob(self) -> float | None:
        return math.log(self.prob) if self.prob else None


class _Drawn(_Candidate):
    top_probs: list[_Candidate] = field(default_factory=list)


class _Completion(_Text):
    stop_type: str
    stopping_word: str = ""
    tokens: list[int] | None = None
    completion_probabilities: list[_Drawn] = field(default_factory=list)


class _Choice(Struct):
    message: Message


class _Parsed(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]


def places(tokens: Sequence[int], listed: Sequence[int]) -> list[int | None]:
    """Where in `tokens` each of `listed` belongs, given that some tokens were left out of that list.

    The bytes of one character can repeat, so an id does not always tell. Such an entry gets no place.
    """

    def earliest(candidates: Iterable[int], wanted: Iterable[int]) -> list[int | None]:
        rest = iter(candidates)
        return [next((place for place in rest if tokens[place] == token), None) for token in wanted]

    forwards = earliest(range(len(tokens)), listed)
    backwards = earliest(reversed(range(len(tokens))), reversed(listed))[::-1]
    if None in forwards:
        return [None] * len(listed)
    return [first if first == last else None for first, last in zip(forwards, backwards, strict=True)]


def _logprobs(tokens: Sequence[int], drawn: Sequence[_Drawn]) -> list[float | None]:
    """A token that ends inside a character has no entry, and a draft model's has one without candidates."""
    logprobs: list[float | None] = [None] * len(tokens)
    for place, entry in zip(places(tokens, [entry.id for entry in drawn]), drawn, strict=True):
        if place is not None and entry.top_probs:
            logprobs[place] = entry.logprob
    return logprobs


def _split_reasoning(prompt: str, text: str) -> tuple[str, str]:
    if not (text.lstrip().startswith(_THINK) or prompt.rstrip().endswith(_THINK)):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix(_THINK).partition(_THOUGHT)
    return reasoning.strip(), rest.lstrip()


class LlamaCpp(Dialect):
    name = "llama.cpp"
    owner = "llamacpp"
    remedy = "upgrade it to a build that knows post_sampling_probs"

    async def _prompt(self, chat: Chat) -> tuple[str, list[int]]:
        try:
            prompt = (await self.link.ask("apply-template", self.template_request(chat), _Prompt)).prompt
        except Erred as error:
            # That is how it reports messages that its template refuses.
            raise Refusal(400, "engine_refused", str(error)) from None
        request = {"model": self.model.name, "content": prompt, "add_special": True, "parse_special": True}
        return prompt, (await self.link.ask("tokenize", request, _Tokens)).tokens

    async def _complete(
        self, chat: Chat, prompt_ids: list[int], temperature: float, count: int
    ) -> _Completion:
        # Past its context a server may drop old tokens, and the stored prompt would not be what it saw.
        room = None if self.model.context is None else max(1, self.model.context - len(prompt_ids) - 1)
        request: Json = _SAMPLING | {
            "model": self.model.name,
            "prompt": prompt_ids,
            "temperature": temperature,
            "n_probs": count,
            "n_predict": min(filter(None, (chat.max_tokens, room)), default=-1),
            "stop": chat.stop,
        }
        if chat.schema is not None:
            del request["grammar"]
            request["json_schema"] = chat.schema
        return await self.link.ask("completion", request, _Completion)

    async def _tool_calls(
        self, chat: Chat, prompt: str, tokens: list[int]
    ) -> tuple[str, tuple[ToolCall, ...]]:
        """Give the chat route the answer as the start of its own, and make it end there."""
        *written, end = tokens
        # Unlike a completion's text, this has the special tokens with which some models mark a call.
        spelled = await self.link.ask("detokenize", {"model": self.model.name, "tokens": written}, _Text)
        begun = {"role": "assistant", "content": _split_reasoning(prompt, spelled.content)[1]}
        earlier = chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages
        request = self.template_request(dataclasses.replace(chat, messages=[*earlier, begun], prefill=True))
        request |= {"max_tokens": 1, "temperature": 0, "logit_bias": [[end, 1000]]}
        try:
            message = (await self.link.ask(CHAT_ROUTE, request, _Parsed)).choices[0].message
            for call in (calls := message.calls()):
                msgspec.json.decode(call.arguments)
        except (Erred, Refusal, ValueError, RecursionError):
            # The model wrote a malformed call, which the agent gets as text.
            return "", ()
        return _split_reasoning("", message.content or "")[1].rstrip(), calls

    async def sample(self, chat: Chat, temperature: float) -> Sample:
        if chat.forces_a_tool:
            raise uncapturable("on llama.cpp, a tool call that tool_choice forces")
        prompt, prompt_ids = await self._prompt(chat)
        completion = await self._complete(chat, prompt_ids, temperature, 1)
        response_ids = require_ids(completion.tokens)
        reasoning, text = _split_reasoning(prompt, completion.content)
        calls: tuple[ToolCall, ...] = ()
        if chat.tools and chat.tool_choice == "auto" and completion.stop_type == "eos":
            before, calls = await self._tool_calls(chat, prompt, response_ids)
            text = before if calls else text
        return Sample(
            reply=Reply(
                text=text,
                reasoning=reasoning,
                tool_calls=calls,
                ending="length" if completion.stop_type == "limit" else "stop",
                stop_sequence=completion.stopping_word or None,
                prompt_tokens=len(prompt_ids),
                response_tokens=len(response_ids),
            ),
            prompt_ids=np.array(prompt_ids, np.int64),
            response_ids=response_ids,
            logprobs=usable(_logprobs(response_ids, completion.completion_probabilities)),
            constrained=chat.schema is not None,
        )

    async def likeliest(self, chat: Chat, temperature: float, count: int) -> list[float]:
        _, prompt_ids = await self._prompt(chat)
        completion = await self._complete(chat, prompt_ids, temperature, count)
        candidates = [one for entry in completion.completion_probabilities[:1] for one in entry.top_probs]
        return [logprob for one in candidates if (logprob := one.logprob) is not None]
