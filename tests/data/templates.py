"""The chat templates that `trl` ships, and a tokenizer to use them with."""

import functools
import importlib.util
from itertools import groupby
from pathlib import Path

from rollq.data.common import SourceRow
from rollq.data.loading.chat.experiences import Chat
from rollq.data.loading.chat.layouts import Layout

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
ORIGINALS = [name for name in SOURCES if not name.endswith("_training")]


@functools.cache
def byte_tokenizer():
    """One token for each byte, so that a mask can be checked to the character."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def converter(source, kind="sft", *, variables=None, columns=None, last=False, tokenizer=None, answers=None):
    """What `load` converts rows with. `source` is the name of one of trl's templates, or a template."""
    layout = Layout(kind, columns or {}, None, answers)
    source = SOURCES.get(source, source)
    chat = Chat(layout, tokenizer or byte_tokenizer(), source, variables or {}, last_turn_only=last)
    return lambda row: chat.convert(SourceRow("", row), 1)


def runs(tokens, mask, tokenizer=None):
    """The text of each unbroken run of masked tokens."""
    decode = (tokenizer or byte_tokenizer()).decode
    grouped = groupby(zip(list(tokens), list(mask), strict=True), lambda pair: bool(pair[1]))
    return [decode([token for token, _ in run]) for masked, run in grouped if masked]


def learned(experience, tokenizer=None):
    response = experience.tokens[experience.prompt_length :]
    return runs(response.tolist(), experience.action_mask.tolist(), tokenizer)


def text_of(experience):
    return byte_tokenizer().decode(experience.tokens.tolist())


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}
