"""A model call as a turn: asked of an engine, stored, and only then answered."""

import msgspec
import numpy as np

import rollq
from rollq.gateway.apis.base import Exchange
from rollq.gateway.chat import Reply
from rollq.gateway.engines.dialect import Sample
from rollq.gateway.engines.pool import Pool
from rollq.gateway.errors import bad_key, invalid, log
from rollq.gateway.metrics import Metrics

_UNTRAINED = {
    "constrained": "a grammar constrained a reply, for response_format, tool_choice or parallel_tool_calls",
    "no_logprob": "the engine gave no log-probability for a token",
}


class Turns:
    def __init__(self, experiment: rollq.AsyncExperiment, engines: Pool, metrics: Metrics) -> None:
        self._experiment = experiment
        self._engines = engines
        self._metrics = metrics
        self._unsaid = dict(_UNTRAINED)

    async def answer(self, call: rollq.AsyncModelCall, exchange: Exchange) -> Reply:
        """The first reply that was stored for the call, which may be another gateway's."""
        reply, repeated = call.reply, True
        if reply is None:
            sample = await self._engines.sample(call.episode_id, exchange.chat)
            try:
                stored = await self._store(call, exchange, sample)
            except rollq.InvalidInput as error:
                raise invalid(f"the turn cannot be stored: {error}") from None
            reply, repeated = stored.reply, stored.duplicate
        self._metrics.calls.labels(exchange.name, "repeated" if repeated else "stored").inc()
        return msgspec.json.decode(reply, type=Reply)

    async def _store(
        self, call: rollq.AsyncModelCall, exchange: Exchange, sample: Sample
    ) -> rollq.StoredTurn:
        trainable = ~np.isnan(sample.logprobs) & (not sample.constrained)
        stored = await call.store(
            sample.prompt_ids,
            sample.response_ids,
            sample.logprobs,
            reply=msgspec.json.encode(sample.reply),
            version=[await self._experiment.version(label) for label in dict.fromkeys(sample.labels)],
            messages=exchange.chat.with_reply(sample.reply),
            tools=exchange.chat.tools or None,
            routed_experts=sample.routed_experts,
            truncated=sample.reply.ending == "length",
            trainable=trainable,
        )
        if stored is None:
            raise bad_key()
        if not stored.duplicate:
            self._count(sample, int(trainable.sum()), stored.branch)
        return stored

    def _count(self, sample: Sample, trained: int, branch: str | None) -> None:
        self._metrics.trained_tokens.inc(trained)
        if branch is not None:
            self._metrics.branches.labels(branch).inc()
        if untrained := len(sample.response_ids) - trained:
            reason = "constrained" if sample.constrained else "no_logprob"
            self._metrics.untrained_tokens.labels(reason).inc(untrained)
            if explanation := self._unsaid.pop(reason, None):
                log.warning("%s. Such tokens are stored, but not trained on", explanation)
