"""Which features a seed uses, and a buffer that has them."""

from tests.model.reference.rules import TICK

FEATURES = (
    *("orders", "reuse", "cooldown", "attempts", "floors", "capacity", "eviction", "retention"),
    *("assembly", "rewards", "fields", "readers", "mix", "weights", "tokens", "slots", "pace"),
    *("names", "launches", "zombies", "checkpoints", "ranks", "prefetch"),
    *("amendments", "late copies", "long polls", "end"),
)
ORDERS = ["fifo", "newest", "shuffle", "priority"]
MIXES = [{"a": 1, "b": 1}, {"a": 2, "b": 1}, {"a": 5, "b": 3, "c": 2}, {"b": 1, "c": 3}]
_NEEDS = {
    "pace": {"slots", "names"},
    "launches": {"names"},
    "zombies": {"names"},
    "checkpoints": {"names"},
    "ranks": {"names"},
}
_EXCLUDES = {
    "pace": {"orders", "reuse", "cooldown", "eviction", "weights", "tokens", "floors"},
    "weights": {"cooldown"},
}


def draw_features(draw):
    """A run with a few features gets deeper into them than one with all, so the share varies."""
    share = draw.uniform(0.3, 0.7)
    features = {name for name in FEATURES if draw.random() < share * (0.6 if name == "pace" else 1)}
    for name in FEATURES:
        if name in features:
            features |= _NEEDS.get(name, set())
    for name, excluded in _EXCLUDES.items():
        features -= excluded if name in features else set()
    return features


def draw_config(draw, features):
    options = {
        "orders": {"order": ORDERS},
        "reuse": {"max_uses": [2, 3, None]},
        "cooldown": {"reuse_cooldown": [TICK / 2]},
        "attempts": {"max_attempts": [1, 2]},
        "capacity": {"capacity": [2, 4, 8]},
        "eviction": {"capacity": [3, 6], "when_full": ["evict"]},
        "retention": {"retention_seconds": [0, 0, TICK / 2]},
        "assembly": {"group_size": [2, 2, 3]},
        "rewards": {"require_reward": [True]},
        "fields": {"requires": [["ref"], ["ref"], ["reward"], ["ref", "reward"]], "max_held": [4, 100]},
        "mix": {"mix": MIXES, "when_short": ["wait", "borrow"]},
        "weights": {"order": ["priority"], "weighted": [True]},
    }
    config = {"order": "fifo", "max_uses": 1, "hold_timeout": 2.5 * TICK}
    config["partial_groups"] = draw.choice(["drop", "drop", "serve"])
    for feature, settings in options.items():
        if feature in features:
            config |= {name: draw.choice(values) for name, values in settings.items()}
    if config["max_uses"] is None and "capacity" in config:
        config["when_full"] = "evict"
    if "pace" in features:
        config["pace"] = draw_pace(draw, features)
    return config


def draw_pace(draw, features):
    return {
        "groups_per_version": draw.choice([2, 2, 4]) if "ranks" in features else draw.randint(1, 3),
        "max_staleness": draw.randint(0, 2),
        "stragglers": draw.choice(["wait", "wait", "skip"]),
    }


def draw_reader(draw, name, config):
    # Equal priorities have rules of their own, which the reference leaves out. Weights of 0 are equal.
    orders = ORDERS[:3] if "weighted" in config else ORDERS
    return {
        "name": name,
        "requires": draw.choice([[], [], ["ref"]]),
        "order": draw.choice(["fifo", *orders]),
        "max_uses": draw.choice([1, 1, 2]),
        "start": draw.choice(["oldest", "oldest", "next"]),
        "retains": draw.random() < 0.6,
        "sources": draw.choice([None, None, ["a"]]) if "mix" in config else None,
    }
