"""The layouts in which chat data comes, and the programs that save it."""

import json
import re

import datasets
import pandas as pd
import pytest

from rollq import InvalidInput
from rollq.data.loading.chat.experiences import Chat
from rollq.data.loading.chat.layouts import Layout
from rollq.data.loading.items import seal
from rollq.data.sources.opening import Reading, read
from tests.data.templates import SOURCES, byte_tokenizer, call, converter, learned, runs, turn

S, U, A, NO = (
    turn("system", "Be brief"),
    turn("user", "Tide?"),
    turn("assistant", "Six"),
    turn("assistant", "No"),
)
EARLIER = [turn("user", "Hi"), turn("assistant", "Hello")]
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
WIND = {"name": "wind", "parameters": {"type": "object", "properties": {"hours": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": TIDE}]
CALLING = turn("assistant", "", tool_calls=[call("tide", {"port": "Oban"})])
AGENT = {"messages": [U, CALLING, turn("tool", "6"), A], "tools": TOOLS}
ARGUMENTS = {"name": "tide", "arguments": '{"port": "Oban"}'}


def said(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in zip(pairs[::2], pairs[1::2], strict=True)]


SAME = {
    "ShareGPT": (
        {"conversations": said("human", "Tide?", "gpt", "Six"), "system": "Be brief", "tools": "[]"},
        {"messages": [S, U, A]},
    ),
    "ShareGPT with tools": (
        {
            "conversations": said(
                "human", "Tide?", "function_call", json.dumps(ARGUMENTS), "observation", "6", "gpt", "Six"
            ),
            "tools": json.dumps([TIDE]),
        },
        AGENT,
    ),
    "OpenAI's functions": (
        {
            "messages": [U, turn("assistant", None, function_call=ARGUMENTS), turn("function", 6), A],
            "functions": [TIDE],
        },
        AGENT,
    ),
    "both of OpenAI's forms": (
        {
            "messages": [U, CALLING | {"function_call": ARGUMENTS}, CALLING | {"function_call": WIND}],
            "tools": TOOLS,
            "functions": [TIDE, {"name": "wind", "input_schema": WIND["parameters"]}],
        },
        {
            "messages": [U, CALLING, CALLING | {"tool_calls": [*CALLING["tool_calls"], WIND]}],
            "tools": [TIDE, WIND],
        },
    ),
    "TRL's prompt with earlier answers": (
        {"prompt": [*EARLIER, U], "completion": [A]},
        {"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, U, A]},
    ),
    "torchtune's mask": (
        {"messages": [EARLIER[0], EARLIER[1] | {"masked": True}, U, A | {"masked": False}]},
        {"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, U, A]},
    ),
    "a mask of messages": (
        {"messages": [*EARLIER, U, A], "Message Loss Mask": "[false, 0, 0, 1.0]", "system": "Be brief"},
        {"messages": [S, EARLIER[0], EARLIER[1] | {"weight": 0}, U, A]},
    ),
    "a mask over a prompt and its completion": (
        {"prompt": [*EARLIER, U], "completion": [A], "message_loss_mask": [0, 1, 0, 0]},
        {"messages": [*EARLIER, U, A | {"weight": 0}]},
    ),
    "masks and weights that change nothing": (
        {"messages": [U, A], "weight": "1.0", "loss_mask": None, "masked_text": "a", "labels": [3, 0]},
        {"messages": [U, A]},
    ),
    "Alpaca": (
        {"instruction": "Tide?", "input": "Oban", "output": "Six", "history": [["Hi", "Hello"]], "text": "x"},
        {"messages": [*EARLIER, turn("user", "Tide?\nOban"), A]},
    ),
    "Alpaca without input": ({"instruction": "Tide?", "input": "", "output": "Six"}, {"messages": [U, A]}),
    "a prompt that has its input": (
        {"prompt": "Tide?", "input": "Tide", "response": "Six"},
        {"messages": [U, A]},
    ),
    "KTO's good answer": (
        {"prompt": [U], "completion": [A], "label": True, "images": []},
        {"messages": [U, A]},
    ),
    "an answer beside the messages": ({"messages": [U], "response": "Six", "label": 0}, {"messages": [U, A]}),
    "ShareGPT's preference": (
        {
            "conversations": said("human", "Tide?"),
            "chosen": said("gpt", "Six")[0],
            "rejected": said("gpt", "No")[0],
        },
        {"prompt": [U], "chosen": [A], "rejected": [NO]},
    ),
    "Alpaca's preference": (
        {"instruction": "Tide?", "input": "Oban", "chosen": "Six", "rejected": "No"},
        {"prompt": "Tide?\nOban", "chosen": [A], "rejected": [NO]},
    ),
    "OpenAI's preference": (
        {
            "input": {"messages": [U], "tools": TOOLS},
            "preferred_output": [CALLING],
            "non_preferred_output": [NO],
        },
        {"prompt": [U], "chosen": [CALLING], "rejected": [NO], "tools": TOOLS},
    ),
    "UltraFeedback": (
        {"prompt": "Tide?", "chosen": [U, A], "rejected": [U, NO], "messages": [U, A]},
        {"prompt": [U], "chosen": [A], "rejected": [NO]},
    ),
}


@pytest.mark.parametrize("layout", SAME)
def test_a_layout_gives_what_plain_messages_give(layout):
    row, plain = SAME[layout]
    convert = converter("qwen2_5", "dpo" if "chosen" in plain else "sft")
    assert seal(convert(row)).record == seal(convert(plain)).record


def test_a_field_may_lie_inside_a_column():
    row = {"prompt": [U], "extra_info": {"answers": ["Six"]}}
    convert = converter("qwen2_5", columns={"response": "extra_info.answers.0"})
    assert convert(row).messages == [U, A]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
@pytest.mark.parametrize("key", ["weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "train"])
def test_a_turn_of_weight_0_is_context(name, key):
    messages = [EARLIER[0] | {key: 0}, EARLIER[1] | {key: False}, U | {key: 1}, A | {key: "1.0"}]
    experience = converter(name)({"messages": messages})
    assert [run.strip() for run in learned(experience)] == ["Six<|im_end|>"]
    assert experience.prompt_text.endswith("Tide?<|im_end|>\n<|im_start|>assistant\n")


def test_only_the_last_turn_can_be_learned():
    assert learned(converter("qwen2_5", last=True)(AGENT)) == ["Six<|im_end|>"]


def test_a_tools_output_in_an_answer_is_masked():
    pair = converter("qwen2_5", "dpo")({"chosen": AGENT["messages"], "rejected": [U, NO]})
    written = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call><|im_end|>'
    assert runs(pair.chosen.tolist(), pair.fields["chosen_mask"]) == [written, "Six<|im_end|>"]
    assert runs(pair.rejected.tolist(), pair.fields["rejected_mask"]) == ["No<|im_end|>"]


def test_a_null_that_was_meant_is_kept():
    tool = {"name": "tide", "parameters": {"properties": {"day": {"default": None}}}}
    row = {"messages": [U, turn("assistant", "", tool_calls=[call("tide", {"day": None})])], "tools": [tool]}
    experience = converter("qwen2_5")(row)
    assert '{"day": null}' in experience.response_text
    assert '{"default": null}' in experience.prompt_text


def answering(**keys):
    return {"messages": [U, A | keys]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [U, A], "videos": ["a.mp4"]}, "only text and images can be loaded. To load the row"),
        ({"messages": [U, A], "message_loss_mask": [1]}, "a 0 or 1 for each of 2 messages"),
        ({"messages": [U, A], "message_loss_mask": [0, 0.5]}, "a mask holds only 0 or 1"),
        ({"messages": [U, A], "message_loss_mask": [1, 0]}, "nothing would be learned"),
        (answering(weight=0) | {"message_loss_mask": [0, 1]}, "turns on message 2"),
        ({"prompt": "q", "completion": "a", "label": False}, "columns={'label': ''}"),
        ({"prompt": "q", "completion": "a", "label": "0"}, "marks the answer as one to avoid"),
        ({"messages": [U, A], "kto_tag": "False"}, "the column 'kto_tag' marks"),
        ({"messages": [U, A], "history": [["Hi", "Hello"]]}, "has turns that are not among the messages"),
        (
            {"prompt": "q", "input": {"a": 1}, "response": "a"},
            "would be added to the prompt, but is not text",
        ),
        ({"prompt": '[{"role": "user", "content": "cut', "response": "a"}, "which is not valid JSON"),
        ({"conversations": said("human", "q", "parrot", "a")}, "message 2 of messages: it is from 'parrot'"),
        (answering(content=[{"type": "video", "video": "a.mp4"}]), "only text and images can be loaded"),
        (
            answering(content=[{"type": "text", "text": "a", "weight": 0}]),
            "a part of its content has a weight",
        ),
        (answering(content='[{"type":"text","text":"a"}]'), "a list of parts written as JSON text"),
        (answering(audio={"id": "a"}), "its 'audio' cannot be put into tokens"),
        (answering(content="Hi \ud83d"), "Hi \\ud83d' ends with a lone surrogate"),
        (answering(channel="analysis"), "would be trained as an answer"),
        (answering(role=""), "message 2 of messages needs a 'role'"),
        (answering(weight=0.5), "its weight is 0.5, and a mask holds only 0 or 1"),
        (answering(weight=1, loss=False), "its weights disagree"),
        (answering(weight=0), "nothing would be learned"),
        (answering(tool_calls=[call("tide", "{oops")]), "the arguments of 'tide' holds '{oops'"),
        (answering(tool_calls=[call("tide", "[1]")]), "the arguments of 'tide' must be an object"),
        (answering(tool_calls=[{"function": {}}]), "a tool call needs a 'name'"),
    ],
)
def test_what_cannot_reach_the_tokens_is_refused(row, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        converter("qwen2_5")(row)


def test_a_column_that_is_turned_off_or_used_otherwise_is_no_objection():
    row = {"prompt": "Tide?", "label": "False", "images": ["a.png"]}
    assert learned(converter("qwen2_5", columns={"response": "label", "images": ""})(row)) == [
        "False<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loss_mask", [0, 0, 0, 1]),
        ("turnWeights", "[0 1]"),
        ("Sample Weight", "0.25"),
        ("train_on_last_turn", True),
        ("masked", True),
        ("labels", [-100, 7]),
    ],
)
def test_an_unused_mask_or_weight_needs_an_answer(name, value):
    rows = {"sft": {"messages": [U, A]}, "dpo": {"prompt": [U], "chosen": [A], "rejected": [NO]}}
    for kind, row in rows.items():
        with pytest.raises(InvalidInput, match=f"the column '{name}' looks like a mask or a weight"):
            converter("qwen2_5", kind)(row | {name: value})
        assert converter("qwen2_5", kind, columns={name: ""})(row | {name: value}).messages[0] == U


def test_a_mask_under_another_name():
    row = {"messages": [*EARLIER, U, A], "keep_mask": [0, 0, 0, 1]}
    assert learned(converter("qwen2_5", columns={"message_loss_mask": "keep_mask"})(row)) == ["Six<|im_end|>"]
    with pytest.raises(InvalidInput, match="a message's key 'trainable' looks like a mask"):
        converter("qwen2_5")(answering(trainable=False))


@pytest.mark.parametrize("prompt", ["Write a chat", [turn("user", "Write a chat")]])
def test_an_answer_that_is_a_chat_in_json_is_learned_as_text(prompt):
    good, bad = json.dumps(EARLIER), json.dumps([U])
    assert learned(converter("qwen2_5")({"prompt": prompt, "response": good})) == [f"{good}<|im_end|>"]
    pair = converter("qwen2_5", "dpo")({"prompt": prompt, "chosen": good, "rejected": bad})
    assert pair.chosen_messages + pair.rejected_messages == [turn("assistant", good), turn("assistant", bad)]


def test_an_answer_that_could_be_text_or_messages_needs_an_answer():
    row = {"prompt": "Tide?", "response": json.dumps([A])}
    pair = {"instruction": "Chat", "chosen": json.dumps([U, A]), "rejected": json.dumps([U, NO])}
    for kind, unclear in (("sft", row), ("dpo", pair)):
        with pytest.raises(InvalidInput, match="Say which with answers='messages' or answers='text'"):
            converter("qwen2_5", kind)(unclear)
    assert converter("qwen2_5", answers="messages")(row).messages == [U, A]
    assert converter("qwen2_5", answers="text")(row).messages == [U, turn("assistant", row["response"])]


WINDY = turn("assistant", "", tool_calls=[call("wind", {"hours": 3})])
VERL = {"data_source": "sums", "prompt": [U], "extra_info": {"index": 0, "numbers": [1, 2]}}
ROWS = {
    "sft": [
        AGENT,
        {
            "messages": [*EARLIER[:1], EARLIER[1] | {"weight": 0}, U, WINDY],
            "tools": [{"type": "function", "function": WIND}],
        },
        {"messages": [turn("user", 'It\'s "é"}\n {'), A]},
    ],
    "alpaca": [
        SAME["Alpaca"][0] | {"history": [["Hi", "Hello"], ["And", "So"]]},
        {"instruction": "a", "output": "b"},
    ],
    "dpo": [{"prompt": [S, U], "chosen": [one], "rejected": A} for one in (CALLING, WINDY)],
    "task": [VERL | {"reward_model": {"style": "rule", "ground_truth": truth}} for truth in ("a", "b")],
    "task with JSON types": [
        VERL | {"reward_model": {"style": "rule", "ground_truth": "a"}},
        VERL | {"reward_model": {"ground_truth": [1, 2], "tolerance": None}},
    ],
}


def savings(rows, folder, *, structs):
    """The same rows as files and objects. `structs` is whether Arrow can hold them without its JSON type."""
    names = dict.fromkeys(key for row in rows for key in row)
    full = [{name: row.get(name) for name in names} for row in rows]
    data_set, frame = datasets.Dataset.from_list(full, on_mixed_types="use_json"), pd.DataFrame(rows)
    data_set.to_parquet(folder / "datasets.parquet")
    data_set.to_csv(folder / "datasets.csv")
    frame.to_csv(folder / "pandas.csv")
    frame.to_json(folder / "pandas.jsonl", orient="records", lines=True)
    yield from (data_set, frame, frame.to_dict("records"), pd.read_parquet(folder / "datasets.parquet"))
    yield pd.read_parquet(folder / "datasets.parquet", dtype_backend="pyarrow")
    if structs:
        frame.to_parquet(folder / "pandas.parquet")
        yield pd.read_parquet(folder / "pandas.parquet")
    yield from sorted(folder.iterdir())


@pytest.mark.parametrize("name", ["sft", "alpaca", "dpo"])
def test_chats_are_the_same_whatever_saved_them(name, tmp_path):
    layout = Layout("dpo" if name == "dpo" else "sft", {}, None)
    chat = Chat(layout, byte_tokenizer(), SOURCES["qwen2_5"], {}, last_turn_only=False)

    def items(source):
        made = [chat.convert(row, 1) for row in read(source, Reading())]
        return [(chat.show(one), one.eid, one.messages, one.tools) for one in made]

    for source in savings(ROWS[name], tmp_path, structs=True):
        assert items(source) == items(ROWS[name]), source


@pytest.mark.parametrize("name", ["task", "task with JSON types"])
def test_verls_tasks_are_the_same_whatever_saved_them(loads, name):
    rows = ROWS[name]
    for number, source in enumerate(savings(rows, loads.folder, structs=name == "task")):
        loads.load(source, name=str(number), priority_column="extra_info.index")
        assert repr(loads.tasks()[-2:]) == repr(rows), source
