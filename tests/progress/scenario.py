"""Which features a seed uses, and the settings that they lead to."""

import rollq

SOURCES = "a", "b", "c"
"""The first is in every mix, and never finishes."""
RUNS = 3

_SETTINGS = "mix", "borrow", "skip", "group_size", "judge", "rewards", "capacity", "max_held"
_EXPLORERS = "slots", "publish", "crashes", "finishing"
_TRAINER = "prefetch", "ranks", "same version", "restores", "restarts", "discards", "changes"


def draw_features(draw):
    share = draw.uniform(0.35, 0.75)
    features = {name for name in (*_SETTINGS, *_EXPLORERS, *_TRAINER) if draw.random() < share}
    if draw.random() < 0.6:
        features.add("pace")
    if features & {"pace", "crashes"}:
        features.add("slots")
    if "pace" not in features:
        # Something has to hold the explorers back.
        features |= {"capacity", "max_held"}
    return features


def draw_limits(draw, features):
    """The settings that may change during a run."""
    limits = {}
    if "pace" in features:
        limits["pace"] = rollq.Pace(
            groups_per_version=draw_size(draw, features),
            max_staleness=draw.randint(0, 2),
            stragglers="skip" if "skip" in features and draw.random() < 0.5 else "wait",
        )
    if "mix" in features:
        others = draw.sample(SOURCES[1:], draw.choice([0, 1, 1, 2, 2]))
        limits["mix"] = {source: draw.choice([1, 1, 2, 5]) for source in (SOURCES[0], *others)}
    if "capacity" in features:
        limits["capacity"] = draw.choice([1, 4, 12])
    if "max_held" in features:
        limits["max_held"] = draw.choice([1, 4, 12])
    return limits


def draw_size(draw, features):
    return draw.choice([2, 4] if "ranks" in features else [1, 2, 3])


def fixed_settings(features):
    return {
        "when_short": "borrow" if features >= {"mix", "borrow"} else "wait",
        "group_size": RUNS if "group_size" in features else None,
        "require_reward": "rewards" in features,
        "requires": ["verdict"] * ("judge" in features),
    }
