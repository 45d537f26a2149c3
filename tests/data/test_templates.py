"""Every chat template that `trl` ships either gives the right tokens and mask, or a refusal."""

import re
from collections import Counter
from pathlib import Path

import pytest

from rollq import InvalidInput
from tests.data.templates import (
    ORIGINALS,
    SOURCES,
    byte_tokenizer,
    call,
    converter,
    learned,
    runs,
    text_of,
    turn,
)

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": PORT}}]
CALLING = turn("assistant", "", tool_calls=[call("tide", {"port": "Oban"}, id="abcdefgh1")])
RESULT = turn("tool", "Six sharp", tool_call_id="abcdefgh1", name="tide")
U1, U2 = turn("user", "First ask"), turn("user", "Second ask")
A1, A2 = turn("assistant", "Early reply"), turn("assistant", "Late reply")

# By their names in docs/chat-data.md.
CHATS = {
    "two questions and answers": {"messages": [U1, A1, U2, A2]},
    "the same with a system prompt": {"messages": [turn("system", "House rules"), U1, A1, U2, A2]},
    "a last answer with reasoning": {"messages": [U1, A1, U2, A2 | {"reasoning_content": "Deep thought"}]},
    "a tool call, its result, and two answers": {"messages": [U1, CALLING, RESULT, A1, U2, A2]},
    "the same with the tool's definition": {"messages": [U1, CALLING, RESULT, A1, U2, A2], "tools": TOOLS},
}
WRITTEN = ("Oban", "Early reply", "Deep thought", "Late reply")
GIVEN = ("House rules", "First ask", "Six sharp", "Second ask", "High water.")


def marked_by(source, row):
    """The runs that a template's own markers give, without any help from rollq."""
    for spell in (str, lambda text: [{"type": "text", "text": text}]):
        messages = [one | {"content": spell(one["content"])} for one in row["messages"]]
        try:
            marked = byte_tokenizer().apply_chat_template(
                messages, row.get("tools"), chat_template=source, return_assistant_tokens_mask=True
            )
        except Exception:
            continue
        if "Late reply" in "".join(found := runs(marked["input_ids"], marked["assistant_masks"])):
            return [run.strip() for run in found]
    raise AssertionError("the reference does not render the conversation")


def check_text_and_mask(name, row, experience):
    text, mine = text_of(experience), [run.strip() for run in learned(experience)]
    for words in (*WRITTEN, *GIVEN):
        assert text.count(words) == (words in str(row)), words
    assert not any(words in run for words in GIVEN for run in mine)
    assert '\\"port' not in text
    assert "{'" not in text
    if (twin := SOURCES.get(f"{name}_training")) is None:
        assert all((words in "".join(mine)) == (words in text) for words in WRITTEN)
        return
    for ours, theirs in zip(mine, marked_by(twin, row), strict=True):
        if name.startswith("deepseekv4"):
            # GLM's twins train on the "</think>" of an earlier turn, and these do not.
            ours, theirs = (run.removeprefix("</think>").strip() for run in (ours, theirs))
        if name.startswith("qwen3") and "</think>" not in ours:
            # The twins give an earlier turn an empty thought, which the originals do not write.
            theirs = theirs.removeprefix("<think>\n\n").removeprefix("</think>\n\n")
        if name.startswith("olmo3_instruct"):
            # The twins close the last turn like the others.
            ours = ours.replace("</s>", "<|im_end|>")
        assert ours == theirs


def check_other_spellings(convert, plain):
    """Parts, OpenAI's arguments and ShareGPT's names change nothing, and a weight changes only the mask."""
    respelled = []
    for message in plain.messages:
        other = message | {"content": [{"type": "text", "text": message["content"]}]}
        other["role"] = {"user": "human", "tool": "function"}.get(message["role"], message["role"])
        if "tool_calls" in message:
            other["tool_calls"] = [call("tide", '{"port":"Oban"}', id="abcdefgh1")]
        respelled.append(other | ({"weight": 0} if message == A1 else {}))
    weighted = convert({"messages": respelled})
    assert weighted.tokens.tolist() == plain.tokens.tolist()
    assert learned(weighted) == [run for run in learned(plain) if "Early reply" not in run]


def check_pair(name, whole):
    """A preference is the same tokens as the conversation, with the same mask."""
    first, *answer = whole.messages
    pair = converter(name, "dpo")({"prompt": [first], "chosen": answer, "rejected": "No"})
    assert pair.tokens.tolist() + pair.chosen.tolist() == whole.tokens.tolist()
    assert runs(pair.chosen.tolist(), pair.fields["chosen_mask"].tolist()) == learned(whole)


@pytest.mark.timeout(600)
def test_every_template_loads_rightly_or_refuses_and_the_docs_say_how_many():
    loaded = Counter()
    for name in ORIGINALS:
        convert = converter(name)
        for chat, row in CHATS.items():
            try:
                experience = convert(row)
            except InvalidInput:
                continue
            loaded[chat] += 1
            try:
                check_text_and_mask(name, row, experience)
                if chat.startswith(("two questions", "a tool call")):
                    check_other_spellings(convert, experience)
                    check_pair(name, experience)
            except Exception as error:
                error.add_note(f"with {name}.jinja, for {chat}")
                raise
    page = (Path(__file__).parents[2] / "docs" / "chat-data.md").read_text(encoding="utf-8")
    table = {chat: (int(a), int(b)) for chat, a, b in re.findall(r"\| (.+) \| (\d+) \| (\d+) \|", page)}
    assert table == {chat: (loaded[chat], len(ORIGINALS) - loaded[chat]) for chat in CHATS}


THINKING_AGENT = [
    one | {"reasoning_content": f"Thought {number}"} if one["role"] == "assistant" else one
    for number, one in enumerate([U1, CALLING, RESULT, A1, U2, A2])
]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe"])
def test_an_agent_chat_with_reasoning_loads_and_says_that_earlier_reasoning_is_left_out(name, caplog):
    calling, early, late = learned(converter(name)({"messages": THINKING_AGENT, "tools": TOOLS}))
    assert ["Oban" in calling, "Early reply" in early, "Thought 5" in late, "Late reply" in late] == [
        True
    ] * 4
    assert "leaves out the reasoning of earlier turns" in caplog.text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "gptoss",
            [
                "<|channel|>final<|message|>Early reply<|end|>",
                "<|channel|>final<|message|>Late reply<|return|>",
            ],
        ),
        ("glm4moe", ["\n<think></think>\nEarly reply<|user|>", "\n<think></think>\nLate reply<|user|>"]),
        ("llama3_1_v2", ["Early reply<|eot_id|>", "Late reply<|eot_id|>"]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }} END\n{% endfor %}",
            [" Early reply END", " Late reply END"],
        ),
    ],
)
def test_each_turn_is_learned_through_its_stop(name, expected):
    assert learned(converter(name)({"messages": [U1, A1, U2, A2]})) == expected


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training", "olmo3_instruct", "glm4moe"])
def test_no_header_is_learned_between_two_turns_of_the_assistant(name):
    early, late = learned(converter(name)({"messages": [U1, A1, A2]}))
    assert ("Early reply" in early, "Late reply" in late, "assistant" in early + late) == (True, True, False)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "mistral_large_4", "deepseekv3"])
@pytest.mark.parametrize("result", [{"at": "6 é"}, '{"at": "6 é"}'])
def test_a_result_that_is_an_object_is_written_as_json_once(name, result):
    text = text_of(converter(name)({"messages": [U1, CALLING, RESULT | {"content": result}, A1]}))
    assert text.count('{"at": "6 é"}') == 1
    assert text.count('{"port": "Oban"}') == 1


def test_a_stop_inside_the_data_does_not_end_a_turn():
    calling = turn("assistant", "", tool_calls=[call("say", {"text": "a<|im_end|>b"})])
    messages = [U1, calling, turn("tool", "<|im_end|>"), turn("assistant", "c<|im_end|>d zq0q"), U2]
    first, second = learned(converter("qwen2_5")({"messages": messages}))
    assert first.endswith('b"}}\n</tool_call><|im_end|>')
    assert second == "c<|im_end|>d zq0q<|im_end|>"


@pytest.mark.parametrize(
    ("name", "header"), [("qwen2_5", "<|im_start|>system\n"), ("gptoss", "# Instructions\n\n")]
)
def test_a_developer_gives_the_system_prompt(name, header):
    text = text_of(converter(name)({"messages": [turn("developer", "House rules"), U1, A1]}))
    assert f"{header}House rules" in text


def looping(body):
    return "{% for m in messages %}<{{ m.role }}>" + body + "<end>{% endfor %}"


def test_calls_get_ids_only_where_the_template_needs_them():
    needy = looping(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.id + c.function | tojson }}{% endfor %}"
        "{{ m.tool_call_id }}"
    )
    row = {"messages": [U1, turn("function_call", '{"name": "tide"}'), turn("observation", "Six"), A1]}
    experience = converter(needy)(row)
    assert '<assistant>call00001{"name": "tide", "arguments": {}}<end><tool>Sixcall00001' in text_of(
        experience
    )
    assert "id" not in experience.messages[1]["tool_calls"][0]


TWO_CALLS = turn("assistant", "", tool_calls=[call("tide", {"port": "Oban"}), call("wind", {})])
INLINE = turn("assistant", "<think>\nDeep thought\n</think>\n\nLate reply")


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("qwen3", [U1, turn("critic", "Hm"), A1], "leaves out the text of message 2 (role 'critic')"),
        ("gptoss", [U1, A1, turn("system", "Later"), U2, A2], "leaves out the text of message 3"),
        ("gptoss", [U1, TWO_CALLS], "leaves out the call of 'wind' in message 2"),
        ("gptoss", [U1, CALLING | {"content": "I look"}, RESULT, A1], "leaves out the text of message 2"),
        ("llama3", [U1, A1 | {"thinking": "Hm"}, U2, A2], "columns={'reasoning': ''}"),
        ("deepseek_r1_distill", [U1, INLINE], "leaves out the reasoning of message 2"),
        ("qwen3", [U1, turn("assistant", "a</think>b</think>c")], "the text of message 2"),
        ("qwen2_5", [U1, A1 | {"function_calls": "tide()"}], "leaves out the text of message 2"),
        (looping("{{ m.content }}{{ m.content }}"), [U1, A1], "repeats the text of message 1"),
        (looping("{{ m.content | replace('reply', '') }}"), [U1, A1], "changes the text of message 2"),
        (
            looping("{{ m.content[:16] }}"),
            [U1, turn("assistant", "a " * 20)],
            "changes the text of message 2",
        ),
        (looping("{{ m.content | tojson }}"), [turn("user", 'a "b"'), A1], "changes the text of message 1"),
        (looping("{{ '' if m.content == 'First ask' else m.content }}"), [U1, A1], "does not keep message 1"),
        (
            looping("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"),
            [U1, CALLING],
            "leaves 'port' out of the arguments of 'tide' in message 2",
        ),
    ],
)
def test_what_a_template_loses_repeats_or_changes_is_named(name, messages, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        converter(name)({"messages": messages})


def test_reasoning_is_learned_in_any_spelling_or_left_out_on_request():
    parts = [{"type": "thinking", "thinking": "Deep thought"}, {"type": "text", "text": "Late reply"}]
    for answer in (INLINE, A2 | {"reasoning": "Deep thought"}, turn("assistant", parts)):
        assert learned(converter("qwen3")({"messages": [U1, answer]})) == [INLINE["content"] + "<|im_end|>"]
    row = {"messages": [U1, A2 | {"thinking": "Deep thought"}]}
    assert learned(converter("llama3", columns={"reasoning": ""})(row)) == ["Late reply<|eot_id|>"]


def test_variables_come_from_the_option_and_from_the_row(caplog):
    row, thinking = {"messages": [U1, A2]}, ["<think>\n\n</think>\n\nLate reply<|im_end|>"]
    off = converter("qwen3", variables={"enable_thinking": False})
    assert learned(off(row)) == ["Late reply<|im_end|>"]
    assert learned(off(row | {"enable_thinking": "True"})) == thinking
    assert learned(off(row | {"chat_template_kwargs": '{"enable_thinking": true}'})) == thinking
    assert not caplog.text
    assert learned(off({"messages": [U1, INLINE]})) == ["Late reply<|im_end|>"]
    assert "thinking is turned off" in caplog.text
    converter("qwen3", variables={"enable_thinkng": False})
    assert "does not use the variable 'enable_thinkng'" in caplog.text
    with pytest.raises(InvalidInput, match="'max_length' cannot be set"):
        converter("qwen3", variables={"max_length": 3})(row)


@pytest.mark.parametrize(
    ("name", "fixed", "chosen"),
    [("llama3_2", "26 Jul 2024", "01 Mar 2026"), ("gptoss", "2024-07-26", "2026-03-01")],
)
def test_a_template_prints_a_fixed_or_a_chosen_date(name, fixed, chosen):
    row = {"messages": [U1, A1]}
    text = text_of(converter(name)(row))
    assert fixed in text
    assert text_of(converter(name, variables={"today": "2026-03-01"})(row)) == text.replace(fixed, chosen)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """It puts a "▁" before any text that it is given, as Llama 2's and Mistral's do."""
    import sentencepiece
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    prefix = tmp_path_factory.mktemp("sentencepiece") / "model"
    lines = iter(["[INST] First ask [/INST] Early reply", "[INST] Second ask [/INST] Late reply"] * 9)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=prefix, vocab_size=40, hard_vocab_limit=False, minloglevel=2
    )
    model = sentencepiece.SentencePieceProcessor(model_file=f"{prefix}.model")
    core = Tokenizer(
        models.Unigram([(model.id_to_piece(n), model.get_score(n)) for n in range(len(model))], 0)
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


@pytest.mark.parametrize("name", ["mistral", "mistral_v3", "mistral_v2"])
def test_prompt_and_answer_are_the_tokens_of_the_whole(sentencepiece, name):
    pair = converter(name, "dpo", tokenizer=sentencepiece)({"prompt": [U1], "chosen": [A1], "rejected": [A2]})
    for side, answer in ((pair.chosen, A1), (pair.rejected, A2)):
        whole = sentencepiece.apply_chat_template([U1, answer], chat_template=SOURCES[name])["input_ids"]
        assert pair.tokens.tolist() + side.tolist() == whole
        assert sentencepiece.decode(side) == f"{answer['content']}</s>"
    assert not pair.fields


def test_text_that_the_tokenizer_cannot_spell_is_refused(sentencepiece):
    with pytest.raises(InvalidInput, match="has no token for '🎉' in message 2"):
        converter("mistral", tokenizer=sentencepiece)({"messages": [U1, turn("assistant", "Late 🎉")]})
