import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollq.core.limits import MAX_INT, MIN_INT
from rollq.ui import charts, tokens
from rollq.ui.activity import Meter, Rates


def test_rates_cover_the_window():
    meter = Meter(window=10)
    assert meter.add(0, 1000, 0, 0) is None
    assert meter.add(5, 1100, 50, 500) == Rates(20, 10, 100)
    assert meter.add(15, 1100, 50, 500) == Rates(0, 0, 0)
    assert meter.add(60, 2000, 50, 900) is None


def test_rates_are_never_negative():
    meter = Meter()
    meter.add(0, 100, 100, 0)
    meter.add(1, 100, 0, 0)
    assert meter.add(2, 100, 10, 0).served == 5
    assert meter.add(3, 0, 0, 0) is None


def test_a_sample_spans_the_buffer_and_favours_no_run():
    positions = charts.spread(11, 40_010, 5000)
    assert [(position - 11) // 8 for position in positions] == list(range(5000))
    assert min(np.bincount(np.array(positions) % 8, minlength=8)) > 500
    assert charts.spread(3, 5, 5000) == [3, 4, 5]


@given(st.lists(st.integers(MIN_INT, MAX_INT) | st.integers(0, 100), min_size=1))
def test_bars_hold_each_value_once(values):
    bars = charts.histogram({"all": values}, {"all": len(values)})
    assert len(bars) <= 31
    assert sum(bar["counts"]["all"] for bar in bars) == len(values)
    for bar in bars:
        assert bar["counts"]["all"] == sum(bar["low"] <= value <= bar["high"] for value in values)


def test_one_giant_does_not_flatten_a_histogram():
    *usual, tail = charts.histogram({"all": [*range(200), 10**6]}, {"all": 2010})
    assert [bar["counts"]["all"] for bar in usual] == [100] * 20
    assert tail == {"low": 200, "high": 10**6, "tail": True, "counts": {"all": 10}}


def test_the_reward_curve_leaves_out_what_is_not_finite():
    pairs = [(1, 0.0), (1, 1.0), (1, math.nan), (2, None), (3, math.inf), (4, -2.0)]
    items = [SimpleNamespace(model_version=version, reward=reward) for version, reward in pairs]
    assert charts.reward_curve(items) == [
        {"low": 1, "high": 1, "count": 2, "mean": 0.5, "error": pytest.approx(0.5)},
        {"low": 4, "high": 4, "count": 1, "mean": -2, "error": 0},
    ]


def test_windows_of_tokens_add_up_to_the_text(tokenizer):
    text = "長" * 1000
    document = {"tokens": np.array(tokenizer.encode(text).ids), "prompt_length": 0}
    windows = [tokens.window(document, "response", start, tokenizer) for start in (0, tokens.WINDOW)]
    assert "".join(piece for window in windows for piece in window["pieces"]) == text


def test_tokens_that_fit_nothing(tokenizer):
    document = {"tokens": np.array([0, -100, 2**40, 9999, 32]), "logprobs": np.zeros(2)}
    window = tokens.window(document, "response", 0, tokenizer)
    assert window["pieces"] == [None, None, None, "A"]
    assert (window["logprobs"], window["misfits"]) == (None, ["logprobs has 2 values for 4 response tokens"])
