"""Everything public, as one fact on each line. A later release may add lines, and may lose none."""

import dataclasses
import enum
import inspect
import json
import typing
import urllib.request

import typer.main
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import rollq
from rollq.cli.main import app
from rollq.pipeline.stage_config import StageConfig
from rollq.worker.settings import ServeSettings, WorkerSettings
from tests.upgrade.programs.samples import group, wait_until, with_every_field

# Only rollq makes these, so their constructors are nobody's concern.
_RESULTS = "AsyncBatch Batch ConsumerStats ItemInfo LoadResult PackedBatch PaddedBatch Receipt SetAside Stats"
_PROTOCOLS = "enter exit aenter aexit iter next aiter anext len getitem"
_OPERATORS = (
    "reward_filter invalid_reward_filter reward_std_filter dapo_dynamic_sampling mask_response_truncated "
    "grpo step_wise_grpo reinforce opmd asymre"
)
_ROUTES = (
    "/surface /surface/charts /surface/staleness /surface/count?state=ready /surface/items?before=9 "
    "/surface/items/1 /surface/items/2 /surface/items/1/tokens/response?start=1 /surface/groups/3 "
    "/surface-tasks/items/1"
)
_JSON_COMMANDS = [
    "status",
    "status surface",
    "query surface",
    "query surface --full",
    "query surface-tasks --full",
    "buffers list",
    "buffers show surface",
    "buffers create surface-new",
    "buffers update surface --capacity 100",
    "buffers discard surface --position-min 4 --yes",
    "buffers reset surface --yes",
    "buffers end surface --yes",
    "buffers drop-consumer surface trainer --yes",
    "buffers delete surface-new --yes",
]


def _shown(default):
    return default.name if isinstance(default, enum.Enum) else repr(default)


def _default(function, parameter):
    field = getattr(function, "__dataclass_fields__", {}).get(parameter.name)
    if field is None or field.default_factory is dataclasses.MISSING:
        return _shown(parameter.default)
    made = {_shown(field.default_factory()) for _ in range(2)}
    return made.pop() if len(made) == 1 else "<random>"


def _parameters(name, function):
    yield f"{name}() is {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for place, one in enumerate(parameters, 1):
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD):
            yield f"{name}() takes {one.name} in place {place}"
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            yield f"{name}() takes {one.name}="
        if one.kind is one.VAR_KEYWORD and typing.get_origin(one.annotation) is typing.Unpack:
            yield from (
                f"{name}() takes {key}=" for key in typing.get_args(one.annotation)[0].__annotations__
            )
        if one.default is not one.empty:
            yield f"{name}() has the default {one.name}={_default(function, one)}"
        elif one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
            yield f"{name}() requires {one.name}"


def _model(name, model):
    yield f"{name} is a model"
    for key, field in model.model_fields.items():
        yield f"{name} has {key}"
        if field.is_required():
            yield f"{name} requires {key}"
        else:
            yield f"{name} has the default {key}={field.get_default(call_default_factory=True)!r}"
        if typing.get_origin(field.annotation) is typing.Literal:
            yield from (f"{name} allows {key}={value!r}" for value in typing.get_args(field.annotation))


def _class(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} has the code {kind.code}"
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
    elif name not in _RESULTS.split():
        yield from _parameters(name, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name} has {field.name}" for field in dataclasses.fields(kind))
    for key in dir(kind):
        owner = next(base for base in kind.__mro__ if key in vars(base))
        public = not key.startswith("_") or key in (f"__{one}__" for one in _PROTOCOLS.split())
        if public and owner.__module__.startswith("rollq"):
            yield f"{name} has {key}"
            if inspect.isfunction(member := getattr(kind, key)) and not key.startswith("_"):
                yield from _parameters(f"{name}.{key}", member)


def _python():
    for name in rollq.__all__:
        yield f"rollq has {name}"
        value = getattr(rollq, name)
        if hasattr(value, "model_fields"):
            yield from _model(name, value)
        elif inspect.isclass(value):
            yield from _class(name, value)
        elif callable(value):
            yield from _parameters(name, value)
    operators = {name: rollq.create_operator(name) for name in _OPERATORS.split()}
    shaping = {"reward_shaping_configs": [{"stats_key": "length"}]}
    operators["reward_shaping_mapper"] = rollq.create_operator("reward_shaping_mapper", **shaping)
    for name, operator in operators.items():
        yield from _parameters(f"operator {name}", type(operator))
    yield from _model("the settings of worker", WorkerSettings)
    yield from _model("the settings of serve", ServeSettings)
    yield from _model("a stage's file", StageConfig)


def _command(name, command):
    yield f"`{name}` is a command"
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    yield from (f"`{name}` takes {one.name} in place {place}" for place, one in enumerate(arguments, 1))
    for one in command.params:
        if one not in arguments:
            for flag in (*one.opts, *one.secondary_opts):
                yield f"`{name}` takes {flag}{'' if one.is_flag else ' VALUE'}"
        if one.required:
            yield f"`{name}` requires {one.opts[0]}"
        elif one.default is not None:
            yield f"`{name}` has the default {one.opts[0]}={_shown(one.default)}"
        if one.envvar:
            yield f"`{name}` reads {one.envvar}"
    for word, child in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", child)


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, one in value.items():
            yield f"{path}.{key}"
            yield from _keys(one, f"{path}.{key}")
    elif isinstance(value, list):
        for one in value:
            yield from _keys(one, f"{path}[]")


def _get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return response.read().decode()


def _metrics(worker):
    wait_until(lambda: "rollq_publish_backlog_messages{" in _get(f"{worker}/metrics"))
    for family in text_string_to_metric_families(_get(f"{worker}/metrics")):
        if family.name.startswith("rollq_"):
            yield f"metric {family.name} is a {family.type}"
            for sample in family.samples:
                yield from (f"metric {sample.name} has the label {label}" for label in sample.labels)
    for path in ("/healthz", "/readyz"):
        yield f"the worker answers {path} with {_get(worker + path)!r}"


def _viewer(viewer):
    yield f"the viewer has a page: {'<html' in _get(viewer)}"
    for route in ("", *_ROUTES.split()):
        yield f"GET /api/buffers{route} answers"
        answer = json.loads(_get(f"{viewer}/api/buffers{route}"))
        yield from (f"GET /api/buffers{route} gives {key}" for key in _keys(answer))


def _json_output(url):
    for command in _JSON_COMMANDS:
        result = CliRunner().invoke(app, [*command.split(), "--json", "--url", url], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        yield from (f"`rollq {command} --json` prints {key}" for key in _keys(json.loads(result.stdout)))


def _running(url, worker, viewer):
    config = rollq.BufferConfig(name="surface", capacity=50)
    with rollq.Producer(config, url=url) as producer:
        producer.write(with_every_field())
    with rollq.Pipeline(config, advantage_fn="grpo", acquire=False, url=url) as pipeline:
        metrics = pipeline.process(group("sum", range(2), reward=1.0))
    yield from (f"Pipeline.process() reports {key}" for key in metrics)
    with rollq.Producer(rollq.BufferConfig(name="surface-tasks", kind="task"), url=url) as producer:
        producer.write([{"question": 1}])
    # The worker itself must refuse something, for its count of errors to appear.
    with rollq.Admin(url=url) as admin:
        try:
            admin.stats("missing")
        except rollq.UnknownBuffer as error:
            yield f"a missing buffer is {error.code}"
    with rollq.Consumer("surface", name="trainer", batch_size=1, url=url) as consumer:
        batch, metrics, _ = rollq.SampleStrategy(consumer, max_staleness=1).sample(1)
        yield from (f"SampleStrategy.sample() reports {key}" for key in metrics)
        yield from (f"a Batch has {key}" for key in dir(batch) if not key.startswith("_"))
        yield from (f"state_dict() has {key}" for key in consumer.state_dict())
        yield from _metrics(worker)
        yield from _viewer(viewer)
    yield from _json_output(url)


def listing(url, worker, viewer):
    return sorted(
        {*_python(), *_command("rollq", typer.main.get_command(app)), *_running(url, worker, viewer)}
    )
