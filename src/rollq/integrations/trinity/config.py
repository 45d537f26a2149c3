"""Trinity-RFT's storage settings in rollq's terms."""

import json
from typing import Any
from urllib.parse import parse_qsl

from rollq import BufferConfig, InvalidInput

# The arguments of Trinity-RFT's priority functions, with their defaults.
_PRIORITY_FUNCTIONS = {
    "linear_decay": {"decay": 2.0},
    "decay_limit_randomization": {"decay": 2.0, "use_count_limit": 3, "sigma": 0.0},
}


def _split(config: Any) -> tuple[str | None, dict[str, str]]:
    """The config has no room for options of ours, so they follow the URL in `path`."""
    # Trinity-RFT fills in a path that was left out.
    if not config.path or config.path.endswith(f"/buffer/{config.name}.jsonl"):
        return None, {}
    url, _, query = config.path.partition("?")
    return url or None, dict(parse_qsl(query, keep_blank_values=True))


def connection(config: Any) -> dict[str, Any]:
    """The keywords that connect a client. What they leave as None comes from the environment."""
    url, options = _split(config)
    return {"url": url, "prefix": options.get("prefix")}


def buffer_config(config: Any) -> BufferConfig:
    """The buffer that serves rollouts as Trinity-RFT's queue would."""
    fields: dict[str, Any] = {
        "name": config.name,
        # The queue counts writes, and an explorer step writes about one training batch.
        "capacity": config.capacity * config.batch_size or None,
        # The queue makes no such checks, and a refused write would end the run.
        "max_experience_bytes": 0,
        "check_lengths": False,
    }
    if config.replay_buffer is not None and config.replay_buffer.enable:
        fields |= _replay(config.replay_buffer)
    options = {key: _parse(text) for key, text in _split(config)[1].items() if key != "prefix"}
    return BufferConfig(**fields | options)


def _replay(replay: Any) -> dict[str, Any]:
    defaults = _PRIORITY_FUNCTIONS.get(replay.priority_fn)
    if defaults is None:
        raise InvalidInput(
            f"replay_buffer.priority_fn is {replay.priority_fn!r}, but rollq's workers run no code of yours: "
            f"use {' or '.join(_PRIORITY_FUNCTIONS)}"
        )
    arguments = defaults | dict(replay.priority_fn_args or {})
    if unknown := arguments.keys() - defaults.keys():
        raise InvalidInput(f"priority_fn {replay.priority_fn} does not take {', '.join(sorted(unknown))}")
    limit = max(arguments.get("use_count_limit", 0), 0) or None
    return {
        "order": "priority",
        "when_full": "evict",
        "decay": arguments["decay"],
        "noise": arguments.get("sigma", 0.0),
        "max_uses": 1 if replay.reuse_cooldown_time is None else limit,
        "reuse_cooldown": replay.reuse_cooldown_time or 0.0,
    }


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
