"""A buffer's settings."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rollq.core.checks import Checked, Count, Finite, Int64, Name, Positive, Seconds, Text
from rollq.core.errors import ConfigConflict
from rollq.core.limits import MIB

Kind = Literal["experience", "task"]

# Stored sort keys, states and groups were derived from these, so they cannot change under them.
FIXED_FIELDS = ("name", "kind", "order", "max_uses", "seed", "decay", "noise", "group_size", "require_reward")


class BufferConfig(Checked):
    """What a buffer holds, how it serves it, and its limits. docs/concepts.md describes each field."""

    name: Name
    kind: Kind = "experience"

    order: Literal["fifo", "newest", "shuffle", "priority"] = "fifo"
    seed: Int64 = 0
    decay: Annotated[Finite, Field(ge=-1e100, le=1e100)] = 2.0
    noise: Annotated[Finite, Field(ge=0, le=1e100)] = 0.0
    # TOML has no null, and this is the one field where None is not the default.
    max_uses: Annotated[Positive | None, BeforeValidator(lambda n: None if n == "unlimited" else n)] = 1
    reuse_cooldown: Seconds = 0.0

    capacity: Positive | None = None
    when_full: Literal["wait", "evict"] = "wait"
    max_attempts: Positive | None = None
    retention_bytes: Count | None = None
    retention_seconds: Seconds | None = None
    max_experience_bytes: Count = 32 * MIB

    group_size: Positive | None = None
    require_reward: bool = False
    hold_timeout: Seconds = 1800.0
    partial_groups: Literal["drop", "serve"] = "drop"

    workflow_key: Text = "workflow_key"
    reward_fn_key: Text = "reward_fn_key"
    default_workflow: Text | None = None
    default_reward_fn: Text | None = None

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        if self.max_uses is None and self.capacity is not None and self.when_full == "wait":
            raise ValueError("max_uses=None never frees room, so a capacity needs when_full='evict'")
        if self.kind == "task" and self.holds_items:
            raise ValueError("group_size and require_reward apply to experiences, not to kind='task'")
        return self

    @property
    def holds_items(self) -> bool:
        return self.group_size is not None or self.require_reward

    @property
    def has_retention(self) -> bool:
        return self.retention_bytes is not None or self.retention_seconds is not None


def compare(stored: BufferConfig, wanted: BufferConfig) -> list[str]:
    """Describe the limits in which `wanted` differs; raise if it differs in a fixed field."""
    differences = {
        field: f"{field} is {getattr(stored, field)!r}, not {value!r}"
        for field, value in wanted
        if value != getattr(stored, field)
    }
    if fixed := [field for field in differences if field in FIXED_FIELDS]:
        raise ConfigConflict(
            f"buffer {stored.name!r} exists with other settings: "
            + "; ".join(differences[field] for field in fixed)
            + ". These are fixed at creation: use another name, or delete the buffer",
            fields=fixed,
        )
    return list(differences.values())
