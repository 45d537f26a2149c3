"""The fields of an experience: which are built in, what each takes, and what a writer must say of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollq.core.checks import brief, check_field_name, suggest
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_DEPTH, MAX_FIELDS, MAX_INT
from rollq.items.arrays import Array, dtype_name, from_list
from rollq.items.values import Misfit

Document = dict[str, Any]

# Each tensor field, and the dtype that a list given for it becomes.
TENSOR_FIELDS = {
    "tokens": "int32",
    "logprobs": "float32",
    "action_mask": "bool",
    "token_level_reward": "float32",
    "advantages": "float32",
    "returns": "float32",
    "teacher_logprobs": "float32",
    "chosen": "int32",
    "rejected": "int32",
    "routed_experts": "float32",
}
_USUAL = TENSOR_FIELDS | {"multi_modal_inputs": "float32"}
# Where a list of integers stays one, and as what.
_INTEGERS = {"routed_experts": "int32", "multi_modal_inputs": "int64"}
RUN_FIELDS = frozenset({"action_mask", "token_level_reward", "advantages", "returns"})
# These have one entry for each token of the response.
PER_TOKEN = ("action_mask", "logprobs", "advantages", "returns", "token_level_reward", "teacher_logprobs")
# The custom field with the model version of each token of the response.
VERSIONS = "versions"
# Every other field, and the types it may have in a document.
VALUE_FIELDS: dict[str, tuple[type, ...]] = {
    "eid": (dict,),
    "prompt_length": (int,),
    "reward": (float, int),
    "priority": (float, int),
    "truncate_status": (str,),
    "prompt_text": (str,),
    "response_text": (str,),
    "info": (dict,),
    "metrics": (dict,),
    "multi_modal_inputs": (dict,),
    "messages": (list,),
    "tools": (list, dict, str),
    "chosen_messages": (list,),
    "rejected_messages": (list,),
    "custom_fields": (list,),
    "fields": (dict,),
}
BUILT_IN = frozenset({*TENSOR_FIELDS, *VALUE_FIELDS, "source"})
_ALWAYS_SENT = frozenset({"eid", "source", "prompt_length", "reward", "priority", "truncate_status"})
EID_TYPES = {"batch": (int, str), "task": (int, str), "run": (int,), "step": (int,), "suffix": (str,)}


def always_sent(name: str) -> bool:
    """Whether a built-in field comes even to a consumer that asks for other fields."""
    return name in _ALWAYS_SENT


def to_array(value: Any, name: str) -> Array:
    """A value for a tensor field, a custom field or an entry of `multi_modal_inputs`, as an array."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    return from_list(value, _USUAL.get(name), _INTEGERS.get(name))


def map_inputs(inputs: Any, change: Callable[[Any], Any]) -> dict[Any, Any]:
    """`multi_modal_inputs` with `change` applied to each tensor, array or list of numbers in it.

    None stays None. A list of tensors stays a list, even if their sizes happen to be equal.
    """
    if not isinstance(inputs, Mapping):
        raise InvalidInput(f"multi_modal_inputs must be a dict, not {type(inputs).__name__}")

    def walk(value: Any, path: str, depth: int = 0) -> Any:
        if depth >= MAX_DEPTH:
            raise Misfit(f"nests deeper than {MAX_DEPTH} levels", path)
        if isinstance(value, list | tuple) and ((depth and not value) or _holds_tensors(value, depth)):
            return [walk(one, f"{path}[{index}]", depth + 1) for index, one in enumerate(value)]
        try:
            return None if value is None else change(value)
        except InvalidInput as error:
            raise Misfit.within(path, error) from None

    return {key: walk(value, f"multi_modal_inputs[{brief(key)}]") for key, value in inputs.items()}


def _holds_tensors(values: Sequence[Any], depth: int) -> bool:
    """The first leaf tells, which spares a walk through every pixel."""
    first = next((one for one in values if not isinstance(one, list | tuple) or one), 0)
    if isinstance(first, list | tuple):
        return depth < MAX_DEPTH and _holds_tensors(first, depth + 1)
    return first is None or bool(getattr(first, "ndim", 0))


def check_field(name: Any, value: Any) -> None:
    """Check a field other than a tensor."""
    types = VALUE_FIELDS.get(name)
    if types is None:
        raise InvalidInput(f"is not a field; {suggest(name, BUILT_IN)}")
    if type(value) not in types:
        raise InvalidInput(f"must be a {types[0].__name__}, not {type(value).__name__}")
    if name == "eid":
        for key, part in value.items():
            if type(part) not in EID_TYPES.get(key, ()):
                raise InvalidInput(f"cannot have {brief(key)} = {brief(part)}")
    elif name == "custom_fields":
        for field in value:
            if type(field) is not list or [type(part) for part in field] != [str] * 3:
                raise InvalidInput("must list [source key, destination name, dtype]")


def check_custom_names(fields: Mapping[Any, Any]) -> None:
    for name in fields:
        if check_field_name(name) in BUILT_IN:
            raise InvalidInput(f"fields cannot hold {name!r}, which is built in; set experience.{name}")


def names_in(document: Document) -> list[str]:
    """The built-in and custom fields that have a value."""
    if "fields" not in document:
        return list(document)
    check_custom_names(document["fields"])
    names = [name for name in document if name != "fields"]
    names += [name for name, value in document["fields"].items() if value is not None]
    if len(names) > MAX_FIELDS:
        raise InvalidInput(f"it has {len(names)} fields, built-in ones included; the limit is {MAX_FIELDS}")
    return names


def newest_version(fields: Mapping[str, Any]) -> int | None:
    """The newest of the `versions` among flattened or restored custom fields, if those are integers."""
    versions = fields.get(VERSIONS)
    if type(versions) is list:
        versions = versions[-1] if versions and isinstance(versions[-1], np.ndarray) else versions
    if isinstance(versions, np.ndarray):
        newest = int(versions.max()) if versions.size and "int" in dtype_name(versions) else None
    elif isinstance(versions, list | tuple):
        newest = max((one for one in versions if type(one) is int), default=None)
    else:
        return None
    return None if newest is None else min(newest, MAX_INT)


def flaw_in(document: Document) -> str | None:
    """Say which per-token field does not fit the response, if one does not. Tensors need only a `shape`."""
    if "chosen" in document and "rejected" in document:
        found = next((name for name in PER_TOKEN if name in document), None)
        return found and f"{found} fits neither response of a preference pair"
    shape, prompt = document["tokens"].shape, document.get("prompt_length", 1)
    response = (shape[0] if shape else 1) - prompt
    if response < 0:
        return f"prompt_length is {prompt}, but there are only {prompt + response} tokens"
    for name in PER_TOKEN:
        if name in document:
            shape = document[name].shape
            if not shape or shape[0] != response:
                has = f"length {shape[0]}" if shape else "no length"
                return f"{name} has {has}, but the response has {response} tokens"
    return None
