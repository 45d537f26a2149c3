"""The settings of a buffer and of its readers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rollq.core.checks import Checked, Count, FieldName, Finite, Id, Int64, Name, Positive, Seconds, Text
from rollq.core.errors import ConfigConflict, InvalidInput
from rollq.core.limits import MAX_BATCH_ITEMS, MAX_FIELDS, MAX_SOURCES, MIB

Kind = Literal["experience", "task"]
Order = Literal["fifo", "newest", "shuffle", "priority"]
Mix = dict[str, float]

# TOML has no null, and this is the one field where None is not the default.
_Uses = Annotated[Positive | None, BeforeValidator(lambda n: None if n == "unlimited" else n)]
_Fields = Annotated[tuple[FieldName, ...], Field(max_length=MAX_FIELDS)]
_Mix = Annotated[
    dict[Id, Annotated[float, Field(ge=1e-9, le=1e9)]], Field(min_length=1, max_length=MAX_SOURCES)
]


def _setting(default: Any, description: str, *, fixed: bool = False) -> Any:
    """Stored sort keys, states and groups were derived from a `fixed` one, so it cannot change under them."""
    return Field(default, description=description, json_schema_extra={"fixed": fixed})


class Pace(Checked):
    """How far explorers may run ahead of the trainer."""

    groups_per_version: Annotated[int, Field(ge=1, le=MAX_BATCH_ITEMS)]
    """How many groups the trainer reads with each version of its weights."""
    max_staleness: Annotated[int, Field(ge=0, le=1_000_000)]
    """By how many versions a group may trail the weights that train on it."""
    stragglers: Literal["wait", "skip"] = "wait"
    """Whether the trainer waits for a slot that would otherwise go stale."""


class BufferConfig(Checked):
    """What a buffer holds, how it serves it, and its limits. docs/reference.md describes each field."""

    name: Name = _setting(..., "The buffer's name.", fixed=True)
    kind: Kind = _setting("experience", "experience or task.", fixed=True)

    order: Order = _setting("fifo", "fifo, newest, shuffle or priority.", fixed=True)
    seed: Int64 = _setting(0, "Seed of the shuffle, the noise and weighted draws.", fixed=True)
    decay: Annotated[Finite, Field(ge=-1e100, le=1e100)] = _setting(
        2.0, "What each use takes off an item's priority.", fixed=True
    )
    noise: Annotated[Finite, Field(ge=0, le=1e100)] = _setting(
        0.0, "Standard deviation of the noise on priorities.", fixed=True
    )
    weighted: bool = _setting(False, "Draw at random, in proportion to priority.", fixed=True)
    max_uses: _Uses = _setting(1, "How often an item is served; none for unlimited replay.", fixed=True)
    reuse_cooldown: Seconds = _setting(0.0, "Seconds of rest between two uses.")

    capacity: Positive | None = _setting(None, "Readable items at which the buffer is full, or none.")
    when_full: Literal["wait", "evict"] = _setting("wait", "wait or evict.")
    max_attempts: Positive | None = _setting(None, "Drop an item that was given back this often, or none.")
    retention_bytes: Count | None = _setting(
        None, "Delete used items beyond this size, such as 50GiB, or none."
    )
    retention_seconds: Seconds | None = _setting(None, "Delete used items beyond this age, or none.")
    max_experience_bytes: Count = _setting(32 * MIB, "Refuse larger items; 0 for no limit.")
    check_lengths: bool = _setting(True, "Refuse per-token fields that do not match the response.")

    group_size: Positive | None = _setting(
        None, "Hold each group until this many runs have arrived.", fixed=True
    )
    require_reward: bool = _setting(False, "Hold experiences until they have a reward.", fixed=True)
    requires: _Fields = _setting((), "Hold groups until they have these fields, such as a,b.", fixed=True)
    max_held: Positive | None = _setting(None, "Held items at which new groups must wait, or none.")
    hold_timeout: Seconds = _setting(1800.0, "Seconds for which items and slots are held at most.")
    partial_groups: Literal["drop", "serve"] = _setting("drop", "drop or serve groups that stay incomplete.")

    pace: Pace | None = _setting(None, "Such as groups_per_version=8,max_staleness=2, or none.")
    mix: _Mix | None = _setting(None, "Each source's share of a batch, such as math=5,code=3, or none.")
    when_short: Literal["wait", "borrow"] = _setting("wait", "wait for a short source, or borrow.")

    workflow_key: Text = _setting("workflow_key", "The key of a task that names its workflow.")
    reward_fn_key: Text = _setting("reward_fn_key", "The key of a task that names its reward function.")
    default_workflow: Text | None = _setting(None, "For tasks that name no workflow, or none.")
    default_reward_fn: Text | None = _setting(None, "For tasks that name no reward function, or none.")

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        if self.max_uses is None and self.capacity is not None and self.when_full == "wait":
            raise ValueError("max_uses=None never frees room, so a capacity needs when_full='evict'")
        if self.kind == "task" and (self.holds_items or self.pace):
            raise ValueError(
                "group_size, require_reward, requires and pace apply to experiences, not to kind='task'"
            )
        if self.weighted and self.order != "priority":
            raise ValueError(
                f"weighted=True draws by priority, so it needs order='priority', not {self.order!r}"
            )
        if self.pace:
            needed = {"max_uses": 1, "order": "fifo", "when_full": "wait"}
            if wrong := [
                f"{name}={value!r}" for name, value in needed.items() if getattr(self, name) != value
            ]:
                raise ValueError(
                    f"pace plans when each group is trained on, so it needs {' and '.join(wrong)}"
                )
        return self

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> "BufferConfig":
        """Read what a worker has accepted before, even if today's rules would refuse it."""
        known = _known(cls, fields)
        if known.get("pace"):
            known["pace"] = _known(Pace, known["pace"])
        try:
            return cls(**known)
        except InvalidInput:
            return cls.model_construct(**known)

    @property
    def required(self) -> frozenset[str]:
        """The fields that a group needs before it is served."""
        return frozenset(self.requires + ("reward",) * self.require_reward)

    @property
    def holds_items(self) -> bool:
        return self.group_size is not None or bool(self.required)

    @property
    def has_retention(self) -> bool:
        return self.retention_bytes is not None or self.retention_seconds is not None


FIXED_FIELDS = tuple(
    name for name, field in BufferConfig.model_fields.items() if field.json_schema_extra == {"fixed": True}
)


def _known(model: type[Checked], fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key in model.model_fields}


class ReaderConfig(Checked):
    """An independent way through a buffer, which its consumers share. It is fixed at creation."""

    name: Name
    requires: _Fields = ()
    """The fields that a group needs before this reader gets it."""
    order: Order = "fifo"
    max_uses: _Uses = 1
    start: Literal["oldest", "next"] = "oldest"
    """Whether it begins with what is stored when it first joins, or with the next write."""
    retains: bool = True
    """Whether retention waits for it."""
    sources: Annotated[tuple[Text, ...], Field(min_length=1, max_length=MAX_SOURCES)] | None = None
    """The only sources that it reads."""

    if TYPE_CHECKING:

        def __init__(
            self,
            name: str,
            requires: Sequence[str] = (),
            order: Order = "fifo",
            max_uses: int | None = 1,
            start: Literal["oldest", "next"] = "oldest",
            retains: bool = True,
            sources: Sequence[str] | None = None,
        ) -> None: ...
    else:

        def __init__(self, /, *values: Any, **fields: Any) -> None:
            super().__init__(**dict(zip(ReaderConfig.model_fields, values, strict=False)), **fields)


def compare(stored: BufferConfig, wanted: BufferConfig) -> list[str]:
    """Describe the limits in which `wanted` differs; raise if it differs in a fixed field."""
    # There are two ways to ask for a reward, and any order in which to list fields.
    alike = ("requires", "require_reward") if stored.required == wanted.required else ()
    differences = {
        field: f"{field} is {getattr(stored, field)!r}, not {value!r}"
        for field, value in wanted
        if value != getattr(stored, field) and field not in alike
    }
    if fixed := [field for field in differences if field in FIXED_FIELDS]:
        raise ConfigConflict(
            f"buffer {stored.name!r} exists with other settings: "
            + "; ".join(differences[field] for field in fixed)
            + ". These are fixed at creation: use another name, or delete the buffer",
            fields=fixed,
        )
    return list(differences.values())
