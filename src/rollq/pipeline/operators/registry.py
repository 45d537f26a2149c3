"""Operators by name."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import entry_points
from typing import Any, cast

from rollq.core.advantages import NamedFunction
from rollq.core.checks import brief, suggest
from rollq.core.errors import InvalidInput
from rollq.pipeline.operators import advantages, filters, mappers, token_advantages
from rollq.pipeline.operators.base import Operator
from rollq.pipeline.operators.curriculum import Curriculum
from rollq.pipeline.operators.episodes import SPLITS, Split, each_run

ENTRY_POINTS = "rollq.operators"

BUILT_IN: dict[str, type[Operator]] = {
    "reward_filter": filters.RewardFilter,
    "invalid_reward_filter": filters.InvalidRewardFilter,
    "reward_std_filter": filters.RewardStdFilter,
    "dapo_dynamic_sampling": filters.DapoDynamicSampling,
    "mask_response_truncated": mappers.MaskResponseTruncated,
    "reward_shaping_mapper": mappers.RewardShapingMapper,
    "grpo": advantages.Grpo,
    "step_wise_grpo": advantages.StepWiseGrpo,
    "reinforce": advantages.Reinforce,
    "opmd": advantages.Opmd,
    "asymre": advantages.Asymre,
}
# These came later. A package may have registered one of their names before that, and keeps it.
_REPLACEABLE: dict[str, type[Operator]] = {
    "gigpo": advantages.Gigpo,
    "rec": advantages.Rec,
    "rloo": advantages.Rloo,
    "reinforceplusplus": token_advantages.ReinforcePlusPlus,
    "on_policy_distill": token_advantages.OnPolicyDistill,
    "jsd": token_advantages.Jsd,
    "curriculum": Curriculum,
}
BUILT_IN |= _REPLACEABLE
_NEED_THE_MODEL = {
    "ppo": "value estimates",
    "gae": "value estimates",
    "remax": "the reward of a greedy answer",
    "clipb": "entropies",
    "clipv": "entropies",
}

OperatorSpec = str | Mapping[str, Any] | Operator
"""A name, `{"name": ..., "args": {...}}`, or the operator itself."""


def create_operator(name: str, /, **args: Any) -> Operator:
    """Build a built-in operator, one from the entry point group "rollq.operators", or "module:Class"."""
    factory = _find(name)
    _check_arguments(name, factory, args)
    try:
        operator = factory(**args)
    except Exception as error:
        cause = error if isinstance(error, InvalidInput) else f"{type(error).__name__}: {error}"
        raise InvalidInput(f"cannot create operator {name!r}: {cause}") from error
    return _checked(operator, f"what {name!r} builds")


def resolve_all(
    operators: Iterable[OperatorSpec],
    advantage_fn: OperatorSpec | None,
    client_options: Mapping[str, Any] | None = None,
) -> list[Operator]:
    """A pipeline's operators. Each filter judges the episodes of the advantage function nearest after it.

    `client_options` are for operators that call the service themselves.
    """
    if isinstance(operators, str | Mapping) or not isinstance(operators, Iterable):
        raise InvalidInput(f"operators takes a list, not one {type(operators).__name__}")
    steps = [_resolve(spec) for spec in (*operators, *([] if advantage_fn is None else [advantage_fn]))]
    for index, step in enumerate(steps):
        if isinstance(step, filters.ByEpisode):
            splits = (_split_of(other, step) for other in (*steps[index:], *reversed(steps[:index])))
            if nearest := next(filter(None, splits), None):
                steps[index] = step = step.following(nearest)
        if isinstance(step, Curriculum):
            _check_nothing_is_hidden(steps[:index])
            steps[index] = step.connecting(client_options or {})
    return steps


def _check_nothing_is_hidden(before_curriculum: list[Operator]) -> None:
    for step in before_curriculum:
        by_reward = filters.RewardFilter | filters.RewardStdFilter | filters.DapoDynamicSampling
        if isinstance(step, by_reward) or getattr(step, "std_threshold", None) is not None:
            raise InvalidInput(
                f"put curriculum before {label(step)}, which drops the rollouts that show a task to be "
                "too easy or too hard"
            )


def _split_of(operator: Operator, follower: filters.ByEpisode) -> Split | None:
    """What an advantage function gives one reward. A user's own says so in its attribute `per`."""
    if isinstance(operator, advantages.Advantage):
        return each_run if follower.compares and not operator.compares else operator.episodes
    per = None if isinstance(operator, filters.ByEpisode) else getattr(operator, "per", None)
    return next((split for name, split in SPLITS.items() if name == per), None)


def _resolve(spec: OperatorSpec) -> Operator:
    if isinstance(spec, str):
        return create_operator(spec)
    if isinstance(spec, Mapping):
        config = NamedFunction(**spec)
        return create_operator(config.name, **config.args)
    return _checked(spec, brief(spec))


def label(operator: Operator) -> str:
    """What errors and metrics call an operator."""
    kind = type(operator)
    return next((name for name, built_in in BUILT_IN.items() if built_in is kind), kind.__name__)


def _checked(operator: object, what: str) -> Operator:
    if isinstance(operator, type):
        raise InvalidInput(f"{operator.__name__} is a class; pass an instance of it")
    if not callable(getattr(operator, "process", None)):
        raise InvalidInput(f"{what} is not an operator: it has no process method")
    return cast(Operator, operator)


def _find(name: str) -> Callable[..., object]:
    if not isinstance(name, str):
        raise InvalidInput(f"an operator's name must be a string, not {brief(name)}")
    if name in BUILT_IN and name not in _REPLACEABLE:
        return BUILT_IN[name]
    if ":" in name:
        return _load(name, lambda: pkgutil.resolve_name(name))
    registered = entry_points(group=ENTRY_POINTS)
    if name in registered.names:
        return _load(name, registered[name].load)
    if name in _REPLACEABLE:
        return _REPLACEABLE[name]
    if name in _NEED_THE_MODEL:
        raise InvalidInput(
            f"{name!r} needs {_NEED_THE_MODEL[name]} from the trainer's model, so a pipeline cannot "
            "compute it; leave advantage_fn out, and compute advantages in the trainer"
        )
    raise InvalidInput(f"unknown operator {brief(name)}; {suggest(name, [*BUILT_IN, *registered.names])}")


def _load(name: str, load: Callable[[], Any]) -> Callable[..., object]:
    try:
        factory: Callable[..., object] = load()
    except Exception as error:
        hint = ""
        if isinstance(error, AttributeError) and inspect.ismodule(error.obj):
            hint = f"; {suggest(error.name, [key for key in vars(error.obj) if not key.startswith('_')])}"
        raise InvalidInput(f"cannot load operator {name!r}: {type(error).__name__}: {error}{hint}") from error
    if not callable(factory):
        raise InvalidInput(f"operator {name!r} must name a class, not a {type(factory).__name__}")
    return factory


def _check_arguments(name: str, factory: Callable[..., object], args: Mapping[str, Any]) -> None:
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for unknown in sorted(args.keys() - parameters.keys()):
        hint = suggest(unknown, parameters) if parameters else "it takes none"
        raise InvalidInput(f"operator {name!r} has no argument {brief(unknown)}; {hint}")
