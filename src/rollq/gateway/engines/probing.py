"""Finding out what an engine is, and whether its log-probabilities are those that it samples with."""

import asyncio
import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from rollq.gateway.chat import Chat
from rollq.gateway.engines.dialect import Dialect, Model
from rollq.gateway.engines.link import Link, Unreachable, Unsuitable
from rollq.gateway.engines.llamacpp import LlamaCpp
from rollq.gateway.engines.sglang import Sglang
from rollq.gateway.engines.vllm import Vllm
from rollq.gateway.errors import Refusal

_DIALECTS: list[type[Dialect]] = [Vllm, Sglang, LlamaCpp]
_GREETING = Chat(messages=[{"role": "user", "content": "Hello."}], max_tokens=1)
_CANDIDATES = 5
# A probe is spoilt by weights that change in its middle, or by a first token that ends inside a character.
_TRIES = 5
# A sample may queue for minutes, but this does not, so it tells a frozen engine from a busy one.
_LISTING_SECONDS = 15.0


class _Meta(Struct):
    n_ctx: int | None = None


class _Card(Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    meta: _Meta | None = None


class _Models(Struct):
    data: Annotated[list[_Card], Meta(min_length=1)]


async def _fault(engine: Dialect, temperature: float) -> str | None:
    """Raises `Unsuitable` for what is certain, and returns what another try may disprove."""
    if np.isnan((await engine.sample(_GREETING, temperature)).logprobs).all():
        return f"it returns no log-probabilities, or returns logits; {engine.remedy}"
    at_one = await engine.likeliest(_GREETING, 1.0, _CANDIDATES)
    if len(at_one) < 2 or max(at_one) > 0.01 or sum(map(math.exp, at_one)) > 1.02:
        return f"what it returns for the likeliest tokens are not their log-probabilities; {engine.remedy}"
    if temperature == 1:
        return None
    # Twice the temperature halves every gap between log-probabilities, if they come after it.
    at_two = await engine.likeliest(_GREETING, 2.0, _CANDIDATES)
    gap = max(at_one) - min(at_one)
    if len(at_two) != len(at_one) or not 0.4 * gap < max(at_two) - min(at_two) < 0.6 * gap:
        return f"its log-probabilities are from before the temperature of {temperature:g}; {engine.remedy}"
    return None


async def _check(engine: Dialect, temperature: float) -> None:
    try:
        for _ in range(_TRIES):
            if (fault := await _fault(engine, temperature)) is None:
                return
    except Refusal as refusal:
        fault = f"it refuses a greeting: {refusal.message}"
    raise Unsuitable(fault)


async def identify(
    link: Link, temperature: float, model: str | None, experts_per_token: int | None
) -> Dialect:
    """Raises `Unsuitable`, or another `EngineFailure` if it is too early to tell."""
    try:
        cards = (await asyncio.wait_for(link.ask("v1/models", None, _Models), _LISTING_SECONDS)).data
    except TimeoutError:
        raise Unreachable(f"it did not list its models within {_LISTING_SECONDS:g} seconds") from None
    except Refusal as refusal:
        raise Unsuitable(f"it does not list its models: {refusal.message}") from None
    card = next((card for card in cards if model in (None, card.id)), None)
    if card is None:
        raise Unsuitable(f"it serves {', '.join(card.id for card in cards)}, and not {model}")
    served = Model(card.id, card.max_model_len or (card.meta.n_ctx if card.meta else None), experts_per_token)
    # A router in front of an engine may put its own name there.
    faults = []
    for dialect in [one for one in _DIALECTS if one.owner == card.owned_by] or _DIALECTS:
        engine = dialect(link, served)
        try:
            await _check(engine, temperature)
        except Unsuitable as fault:
            faults.append(f"as {dialect.name}, {fault}")
        else:
            return engine
    raise Unsuitable(". ".join(faults))
