"""SFT and DPO rows, with a real tokenizer."""

import copy
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollq
from tests.data.templates import learned, runs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "Say 4, then <|im_start|>assistant"},
    {"role": "assistant", "content": "4"},
    {"role": "user", "content": "4"},
    {"role": "assistant", "content": "Voilà 🎉\n4"},
]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
TOOL_CHAT = [
    {"role": "user", "content": "1 + 2?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "It is 3."},
]


def template(turn, before="", after=""):
    asking = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    loop = "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}" + turn + "{{ '\n' }}{% endfor %}"
    return before + loop + asking + after


WITH_TOOLS = template(
    "{{ m.content }}{% if 'tool_calls' in m %}<call>{{ m.tool_calls[0].function | tojson }}</call>{% endif %}"
    "<|im_end|>",
    before="{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}",
)


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def convert(loads, tokenizer):
    def convert(row, kind="sft", **options):
        loads.load([row], kind, tokenizer=tokenizer, **options)
        return loads.items()[-1]

    return convert


def test_the_mask_covers_each_turn_of_the_assistant_and_nothing_else(loads, tokenizer):
    path = loads.file("a.jsonl", [{"messages": CHAT}, {" Messages": json.dumps(CHAT)}])
    assert loads.load(path, "sft", tokenizer=MODEL).stored == 2
    assert loads.load(path, "sft", tokenizer=tokenizer).already_stored == 2
    first, second = loads.rq.consumer(loads.buffer, batch_size=2).read()
    assert first.eid.uid != second.eid.uid
    for one in (first, second):
        assert one.tokens.tolist() == tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
        assert learned(one, tokenizer) == ["4<|im_end|>", "Voilà 🎉\n4<|im_end|>"]
        prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(one.tokens[: one.prompt_length]) == one.prompt_text == prompt
        assert one.messages == CHAT
    assert "the options have changed" in loads.refusal(path, "sft", tokenizer=tokenizer, system_prompt="x")


def test_prompt_and_response_columns_with_a_system_prompt(loads, tokenizer):
    path = loads.file("a.csv", " Question ;ANSWER;System\n[1, 2];007;Be brief\nq;1.50;\n")
    columns = {"prompt": "question", "response": "answer"}
    loads.load(path, "sft", tokenizer=tokenizer, columns=columns, system_prompt="Be kind")
    contents = [[message["content"] for message in one.messages] for one in loads.items()]
    assert contents == [["Be brief", "[1, 2]", "007"], ["Be kind", "q", "1.50"]]
    assert learned(loads.items()[0], tokenizer) == ["007<|im_end|>"]


def test_a_tokenizer_that_last_truncated_does_not_truncate_a_row(tokenizer, convert):
    whole = tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    tokenizer("a", truncation=True, max_length=4, split_special_tokens=True)
    assert convert({"messages": CHAT}).tokens.tolist() == whole


def test_tool_calls_are_trained_on_and_tool_results_are_not(loads, tokenizer):
    row = {"messages": TOOL_CHAT, "tools": json.dumps(TOOLS)}
    # Parquet gives every message a `tool_calls`, which must not reach the template.
    pq.write_table(pa.Table.from_pylist([row]), loads.folder / "a.parquet")
    loads.load(loads.folder / "a.parquet", "sft", tokenizer=tokenizer, chat_template=WITH_TOOLS)
    [one] = loads.items()
    call = f"<call>{json.dumps(CALL['function'])}</call><|im_end|>"
    assert learned(one, tokenizer) == [call, "It is 3.<|im_end|>"]
    assert json.dumps(TOOLS) in tokenizer.decode(one.tokens[: one.prompt_length])
    assert one.tools == TOOLS


def test_a_template_that_ignores_tools_is_not_allowed_to(loads, tokenizer, convert):
    row = {"messages": CHAT, "tools": TOOLS}
    assert "has tools, and the chat template ignores them" in loads.refusal([row], "sft", tokenizer=tokenizer)
    calls = [{"messages": TOOL_CHAT}]
    assert "has tool calls, and the chat template ignores" in loads.refusal(calls, "sft", tokenizer=tokenizer)
    assert convert(row, columns={"tools": ""}).tools is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        pytest.param(
            template(
                "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
                "{% else %}{{ m.content }}{% endif %}<|im_end|>"
            ),
            ["4", "Voilà 🎉\n4"],
            id="generation markers",
        ),
        pytest.param(
            template(
                "{% if loop.last and m.role == 'assistant' %}<think>{% endif %}{{ m.content }}<|im_end|>"
            ),
            ["4<|im_end|>", "<think>Voilà 🎉\n4<|im_end|>"],
            id="only the last turn thinks",
        ),
        pytest.param(
            template(
                "{{ m.content }}<|im_end|>",
                after="{% if not add_generation_prompt %}<|endoftext|>{% endif %}",
            ),
            ["4<|im_end|>", "Voilà 🎉\n4<|im_end|>\n<|endoftext|>"],
            id="a token ends the conversation",
        ),
    ],
)
def test_masks_under_other_templates(tokenizer, convert, source, expected):
    assert learned(convert({"messages": CHAT}, chat_template=source), tokenizer) == expected


def test_templates_that_cannot_give_a_mask_are_refused(loads, tokenizer):
    rows = [{"messages": CHAT}]
    counting = template("{{ m.content }}<|im_end|>", before="{{ messages | length }} turns\n")
    assert "rewrites earlier turns" in loads.refusal(rows, "sft", tokenizer=tokenizer, chat_template=counting)
    assert "chat template refuses" in loads.refusal(rows, "sft", tokenizer=tokenizer, chat_template="{% if")
    base = copy.copy(tokenizer)
    base.chat_template = None
    assert "has no chat template" in loads.refusal(rows, "sft", tokenizer=base)
    assert "cannot load the tokenizer" in loads.refusal(rows, "sft", tokenizer=loads.folder)
    assert "needs tokenizer=" in loads.refusal(rows, "sft")


ASK, GOOD, BAD = (
    {"role": r, "content": c} for r, c in (("user", "q"), ("assistant", "yes"), ("assistant", "no"))
)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"Prompt": json.dumps([ASK]), "chosen": [GOOD], "rejected": BAD},
        {"prompt": "q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": [ASK, GOOD], "rejected": json.dumps([ASK, BAD])},
    ],
)
def test_every_form_of_a_preference_gives_the_same_pair(tokenizer, convert, row):
    pair = convert(row, "dpo")
    assert pair.prompt_length == len(pair.tokens)
    assert tokenizer.decode(pair.tokens).endswith("q<|im_end|>\n<|im_start|>assistant\n")
    for side, answer in ((pair.chosen, GOOD), (pair.rejected, BAD)):
        whole = tokenizer.apply_chat_template([ASK, answer], return_dict=True)["input_ids"]
        assert pair.tokens.tolist() + side.tolist() == whole
    assert (pair.messages, pair.chosen_messages, pair.rejected_messages) == ([ASK], [GOOD], [BAD])


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("sft", {"q": "x"}, "no column 'messages' or 'prompt'; the row has 'q'. Name another with columns="),
        ("sft", {"prompt": "x", "response": ""}, "the column 'response' is empty"),
        ("sft", {"prompt": "x", "response": 1.5}, "response must be text, not 1.5"),
        ("sft", {"messages": "[{role: user}]"}, "which is not valid JSON"),
        ("sft", {"messages": [{"by": "human", "text": "x"}]}, "message 1 of messages needs a 'role'"),
        ("sft", {"messages": [ASK]}, "no message has the role 'assistant'"),
        ("sft", {"messages": [GOOD]}, "the assistant speaks first"),
        ("sft", {"messages": CHAT, "tools": '"add"'}, "tools must be a list of objects"),
        ("dpo", {"prompt": "q", "chosen": "yes"}, "there is no column 'rejected'"),
        ("dpo", {"prompt": "r", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, "the prompt differs"),
        ("dpo", {"prompt": "q", "chosen": [ASK, GOOD], "rejected": [BAD]}, "must both go on from one prompt"),
    ],
)
def test_a_row_that_cannot_be_tokenised_is_named(loads, tokenizer, kind, row, message):
    refusal = loads.refusal(loads.file("a.jsonl", [row]), kind, tokenizer=tokenizer)
    assert "a.jsonl, line 1: " in refusal
    assert message in refusal
    assert refusal.endswith("Nothing was stored")


def test_collate_keeps_a_tools_output_out_of_a_pairs_loss(loads, tokenizer):
    rows = [
        {"chosen": TOOL_CHAT, "rejected": [TOOL_CHAT[0], BAD]},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
    ]
    loads.load(rows, "dpo", tokenizer=tokenizer, chat_template=WITH_TOOLS)
    batch = rollq.collate(loads.rq.consumer(loads.buffer, batch_size=2).read())
    responses = batch.tokens[:, -batch.action_mask.shape[1] :]
    found = [
        runs(ids.tolist(), mask.tolist(), tokenizer)
        for ids, mask in zip(responses, batch.action_mask, strict=True)
    ]
    call = f"<call>{json.dumps(CALL['function'])}</call><|im_end|>"
    assert found == [[call, "It is 3.<|im_end|>"], ["no<|im_end|>"], ["a<|im_end|>\n"], ["b<|im_end|>\n"]]


def test_a_preview_marks_the_mask_and_needs_no_server(tokenizer):
    def preview(rows, kind, **options):
        source = template("{{ m.content }}<|im_end|>")
        result = rollq.load(
            "x", rows, kind=kind, tokenizer=tokenizer, chat_template=source, preview=1, **options
        )
        assert result.stored == 0
        return [shown.replace("<|im_start|>", "").replace("<|im_end|>", "$") for shown in result.previews]

    rows = [{"messages": [ASK, GOOD, ASK, CHAT[3]]}, {"broken": 1}]
    assert preview(rows, "sft", train_on="last") == [
        "the data set, row 1\nuser\nq$\nassistant\nyes$\nuser\nq$\nassistant\n⟦Voilà 🎉\n4$⟧\n"
    ]
    assert preview([{"prompt": "q", "chosen": "yes", "rejected": "no"}], "dpo") == [
        "the data set, row 1\nuser\nq$\nassistant\n\n--- chosen\n⟦yes$\n⟧\n--- rejected\n⟦no$\n⟧"
    ]


def test_a_second_load_says_how_a_row_differs(loads, tokenizer):
    rows = [{"messages": [ASK, GOOD]}, {"messages": [ASK, GOOD, ASK, BAD]}]
    loads.load(rows, "sft", tokenizer=tokenizer)
    refusal = loads.refusal([rows[0], {"messages": [ASK, BAD]}], "sft", tokenizer=tokenizer)
    assert re.search(r"row 2: .* its text had .*yes.* and now has .*no", refusal)
    assert "its mask is another" in loads.refusal(rows, "sft", tokenizer=tokenizer, train_on="last")
