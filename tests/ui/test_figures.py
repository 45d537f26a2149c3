import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from rollq.core.limits import MAX_INT, MIN_INT
from rollq.ui import breakdowns, charts, chat, runs, tokens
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
    bars = charts.histogram({"all": Counter(values)})
    assert len(bars) <= 31
    assert sum(bar["counts"]["all"] for bar in bars) == len(values)
    for bar in bars:
        assert bar["counts"]["all"] == sum(bar["low"] <= value <= bar["high"] for value in values)


def test_one_giant_does_not_flatten_a_histogram():
    *usual, tail = charts.histogram({"all": Counter([*range(200), 10**6])}, scale=10)
    assert [bar["counts"]["all"] for bar in usual] == [100] * 20
    assert tail == {"low": 200, "high": 10**6, "tail": True, "counts": {"all": 10}}


def test_the_reward_curve_leaves_out_what_is_not_finite():
    pairs = [(1, 0.0), (1, 1.0), (1, math.nan), (2, None), (3, math.inf), (4, -2.0)]
    items = [SimpleNamespace(model_version=version, reward=reward, source=None) for version, reward in pairs]
    [line] = charts.reward_lines(items)
    assert line["points"] == [
        {"low": 1, "high": 1, "count": 2, "mean": 0.5, "error": pytest.approx(0.5)},
        {"low": 4, "high": 4, "count": 1, "mean": -2, "error": 0},
    ]


@pytest.mark.parametrize(
    ("values", "odd"),
    [
        ([0, 0.25, 0.5, 0.5, 0.75, 1, None], []),
        ([0, 0, 0, 0, 0, 0, 0, 1], [1]),
        ([0.4, 0.5, 0.6, 0.5, 0.4, 0.6, 0.5, 0.5, -90, 100], [-90, 100]),
        ([300, 300, 300, 300, 301], []),
        ([7, 7], []),
        ([None], []),
    ],
)
def test_only_what_is_far_from_the_rest_is_odd(values, odd):
    assert [
        one for one, score in zip(values, breakdowns.oddness(values, values), strict=True) if score > 3
    ] == odd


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


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Like Llama 2's: it puts a "▁" before any text, and spells what it does not know in bytes."""
    import sentencepiece

    folder = tmp_path_factory.mktemp("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["what is the answer", "the answer is four"] * 9),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        byte_fallback=True,
        vocab_size=300,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    tokenizer = Tokenizer(models.BPE({model.id_to_piece(n): n for n in range(len(model))}, []))
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return model.encode, tokenizer


def test_sentencepiece_keeps_its_spaces_and_bytes_at_every_edge(sentencepiece, monkeypatch):
    encode, tokenizer = sentencepiece
    prompt, response = "what is", " the 長長🙂 answer 長"
    document = {"tokens": np.array(encode(prompt + response)), "prompt_length": len(encode(prompt))}
    assert tokens.decode_after(tokenizer, *tokens.sequences(document).values()) == response
    for width in range(1, 8):
        monkeypatch.setattr(tokens, "WINDOW", width)
        windows = [tokens.window(document, "response", start, tokenizer) for start in range(0, 40, width)]
        assert "".join(piece for window in windows for piece in window["pieces"]) == response


def test_runs_are_told_apart_whatever_their_ids_hold():
    def member(run, step, reward):
        uid = f"x/1/1/{run}/{step}/suffix"
        return SimpleNamespace(uid=uid, task_id="1", reward=reward, drop_reason=None)

    found = runs.runs_of(
        [member(2, 10, 0.3), member(2, 9, 5), member(0, 0, 0.1), member(0, 0, 0.2), member(3, 0, None)]
    )
    assert [(run.number, len(run.steps)) for run in found] == [(0, 1), (0, 1), (2, 2), (3, 1)]
    assert runs.compare(found) == (0.2, [pytest.approx(-0.1), 0, pytest.approx(0.1), None])


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            {"content": [{"type": "tool_use", "name": "f", "input": {"a": [1]}}]},
            [("assistant calls f", "a: [1]")],
        ),
        ({"function_call": {"name": "f", "arguments": '{"a": '}}, [("assistant calls f", '{"a": ')]),
        ({"tool_calls": [{"name": "f", "arguments": "[" * 9999}]}, [("assistant calls f", "[" * 9999)]),
        ({"content": "4", "reasoning": "Easy"}, [("assistant reasons", "Easy"), ("assistant", "4")]),
        ({"tool_calls": [7]}, [("assistant", '{"tool_calls": [7]}')]),
        (
            {"content": "<tool_call>{</tool_call> <tool_call>"},
            [("assistant", "<tool_call>{</tool_call> <tool_call>")],
        ),
    ],
    ids=range(6),
)
def test_calls_are_formatted_or_else_shown_as_they_are(message, shown):
    assert [block[:2] for block in chat.message_blocks({"role": "assistant", **message})] == shown
