"""The conversation in a row, whichever of the common layouts the row has."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from xxhash import xxh3_64_hexdigest

from rollq.core.checks import brief, suggest
from rollq.core.errors import InvalidInput
from rollq.data.common import SourceRow, find_column, missing_column, option, suffix_for
from rollq.data.loading.cells import ABSENT, is_blank, parsed, reach, structure
from rollq.data.loading.chat.images import TAG, open_image, place_images
from rollq.data.loading.chat.masks import MASK, is_named_like_a_mask, refuse_unused_masks, with_mask
from rollq.data.loading.chat.messages import (
    FLAGS,
    IMAGES,
    MEDIA,
    OTHER_MEDIA,
    REASONING_KEYS,
    Messages,
    Tools,
    as_text,
    image_parts,
    is_trained,
    read_messages,
    read_tools,
    role_of,
    spells_messages,
)

# Where each field is looked for, in order.
_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction"),
    "response": ("response", "completion", "output"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "system": ("system",),
    "tools": ("tools", "functions", "input.tools"),
    "input": ("input",),
    "history": ("history",),
    MASK: (MASK,),
    "label": ("label", "kto_tag"),
    "enable_thinking": ("enable_thinking",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    **{name: (name,) for name in MEDIA},
}
_NOT_IN = {"sft": ("chosen", "rejected"), "dpo": ("response", "label", MASK)}


@dataclass(frozen=True)
class Dialogue:
    """What a row says. For SFT it has no `sides`; for DPO, `messages` is the prompt."""

    messages: Messages
    sides: list[Messages]
    tools: Tools
    variables: dict[str, Any]
    images: list[Any]
    suffix: str
    """Made from the row alone, so that it is still known under another tokenizer or system prompt."""


class Layout:
    """`columns` names the column of a field that is in none of the usual ones; an empty name turns it off."""

    def __init__(
        self, kind: str, columns: Mapping[str, str], system_prompt: str | None, answers: str | None = None
    ) -> None:
        usual = {field: names for field, names in _COLUMNS.items() if field not in _NOT_IN[kind]}
        known = [*usual, "reasoning"]
        for field in columns.keys() - known:
            if columns[field] or not is_named_like_a_mask(field):
                raise InvalidInput(f"{kind} rows have no field {brief(field)}; {suggest(field, known)}")
        if "messages" not in columns and columns.keys() & {"prompt", "response"}:
            usual["messages"] = ()
        if "images" in columns:
            usual["image"] = ()
        # A column that was named for one field is not also another.
        taken = {column.casefold() for column in columns.values()}
        self.columns = {field: [one for one in names if one not in taken] for field, names in usual.items()}
        self.columns |= {field: [column] if column else [] for field, column in columns.items()}
        self.reasoning_keys = tuple(self.columns.pop("reasoning", REASONING_KEYS))
        self._system_prompt = system_prompt
        self._kind = kind
        self.answers = answers
        self._settled = [column or field for field, column in columns.items()] + self.columns.get(MASK, [])
        self.present = functools.lru_cache(64)(self._present)

    def _present(self, names: tuple[Any, ...]) -> dict[str, list[str]]:
        """The columns of each field that are worth looking for in a row with these names."""

        def may_have(path: str) -> bool:
            return any(find_column(names, one) is not None for one in (path, path.partition(".")[0]))

        return {field: list(filter(may_have, columns)) for field, columns in self.columns.items()}

    def read(self, source_row: SourceRow) -> Dialogue:
        row = _Row(self, source_row)
        row.refuse_what_cannot_be_trained()
        messages, sides = (row.conversation(), []) if self._kind == "sft" else row.preference()
        refuse_unused_masks(source_row.values, "the column", self._settled)
        for message in filter(is_trained, chain(messages, *sides)):
            refuse_unused_masks(message, "a message's key", self._settled)
        messages, sources = place_images(row.with_system(messages), row.images())
        if any(image_parts(one) or (sources and TAG in str(one["content"])) for one in chain(*sides)):
            raise InvalidInput("chosen or rejected has an image, which only their shared prompt can have")
        images, tools = [open_image(source, source_row.folders) for source in sources], row.tools()
        pixels = [xxh3_64_hexdigest(image.tobytes()) for image in images]
        parts = {"messages": messages, "sides": sides, "tools": tools, "images": pixels}
        suffix = suffix_for({name: part for name, part in parts.items() if part})
        if self._system_prompt and role_of(messages[0]) != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        if messages[0]["role"] == "assistant":
            raise InvalidInput("the assistant speaks first, so there is no prompt")
        return Dialogue(messages, sides, tools, row.variables(), images, suffix)


class _Row:
    def __init__(self, layout: Layout, row: SourceRow) -> None:
        self._layout = layout
        self._values = row.values
        self._columnar = row.columnar
        self._present = layout.present(tuple(row.values))

    def _find(self, field: str) -> tuple[str, Any]:
        for column in self._present.get(field, ()):
            if not is_blank(value := reach(self._values, column)):
                return column, value
        return "", None

    def get(self, field: str) -> Any:
        return self._find(field)[1]

    def _lacking(self, *fields: str) -> InvalidInput:
        for field in fields:
            for column in self._layout.columns[field]:
                if reach(self._values, column) is not ABSENT:
                    return InvalidInput(f"the column {brief(column)} is empty")
        columns = [column for field in fields for column in self._layout.columns[field][:1]]
        error = missing_column(" or ".join(map(brief, columns or fields)), self._values)
        return InvalidInput(f"{error}. Name another with {option('columns', {fields[-1]: 'NAME'})}")

    def _objection(self, field: str, cause: str) -> InvalidInput:
        return InvalidInput(
            f"the column {brief(self._find(field)[0])} {cause}. To load the row regardless, "
            f"ignore the column with {option('columns', {field: ''})}"
        )

    def refuse_what_cannot_be_trained(self) -> None:
        for field in OTHER_MEDIA:
            if self._present[field] and not is_blank(structure(self.get(field))):
                raise self._objection(field, "is not empty, and only text and images can be loaded")
        label = str(self.get("label")).strip().lower()
        # In KTO's layout a number says the same. Elsewhere 0 is the name of a class.
        is_kto = self._find("response")[0] == "completion" or self._find("label")[0] == "kto_tag"
        if label == "false" or (is_kto and label in ("0", "0.0", "-1")):
            raise self._objection("label", "marks the answer as one to avoid, and SFT would teach it")

    def images(self) -> list[Any]:
        found = [value for field in IMAGES if not is_blank(value := structure(self.get(field)))]
        if len(found) > 1:
            raise self._objection("image", "is filled, and so is the column of images")
        listed = found[0] if found and isinstance(found[0], list | tuple) else found
        return [one for one in listed if not is_blank(one)]

    def tools(self) -> Tools:
        """A row that is halfway between OpenAI's two layouts has both `tools` and `functions`."""
        tools: list[dict[str, Any]] = []
        for column in self._present["tools"]:
            if not is_blank(value := reach(self._values, column)):
                tools += [tool for tool in read_tools(value) if tool not in tools]
        return tools or None

    def variables(self) -> dict[str, Any]:
        variables = parsed(self.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise InvalidInput(f"chat_template_kwargs must be an object, not {brief(variables)}")
        if (thinking := self.get("enable_thinking")) is not None:
            if (flag := FLAGS.get(str(thinking).strip().lower())) is None:
                raise InvalidInput(f"enable_thinking must be true or false, not {brief(thinking)}")
            variables = variables | {"enable_thinking": flag}
        return {name: value for name, value in variables.items() if value is not None}

    def _messages(self, value: Any, field: str) -> Messages:
        return read_messages(value, field, self._layout.reasoning_keys, columnar=self._columnar)

    def _turns(self, field: str, role: str, value: Any = None) -> Messages:
        """A field that holds text, one message or a list of them."""
        if (value := self.get(field) if value is None else value) is None:
            raise self._lacking(field)
        if spells_messages(value):
            value = parsed(value, field)
        if isinstance(value, list | dict):
            return self._messages([value] if isinstance(value, dict) else value, field)
        return [{"role": role, "content": as_text(value, field)}]

    def _answer(self, field: str) -> Messages:
        """Text that spells a chat is messages that a table could not hold, or what the model should write."""
        value = self.get(field)
        if (
            not spells_messages(value)
            or (meaning := self._layout.answers or self._meaning(field)) == "messages"
        ):
            return self._turns(field, "assistant")
        if meaning == "text":
            return [{"role": "assistant", "content": value}]
        raise InvalidInput(
            f"the column {brief(self._find(field)[0])} spells a chat, which could be messages or the very "
            f"text to learn. Say which with {option('answers', 'messages')} or {option('answers', 'text')}"
        )

    def _meaning(self, field: str) -> str | None:
        """Tells the two apart by how the chat fits the prompt. None if it could be either."""
        if not (prompt := self._context()):
            return "messages"
        try:
            turns = self._turns(field, "assistant")
        except InvalidInput:
            return None
        asked = [one["content"] for one in prompt if one["role"] == "user"][-1:]
        if role_of(turns[0]) in ("system", "user"):
            if any(one["content"] in asked for one in turns):
                return None if field == "response" else "messages"
            if prompt[-1]["role"] != "assistant":
                chosen, rejected = (str(self.get(side)).partition("}")[0] for side in ("chosen", "rejected"))
                return "text" if field == "response" or chosen != rejected else None
        # It would go on from the prompt, and does if the prompt's messages were saved as text too.
        return "messages" if any(spells_messages(self.get(one)) for one in ("prompt", "messages")) else None

    def _context(self) -> Messages | None:
        """What the answers follow. Beside a preference's prompt, `messages` is often the chosen whole."""
        if self.get("prompt") is not None and "chosen" in self._present:
            return self._prompt()
        return self._whole() or self._prompt()

    def _prompt(self) -> Messages | None:
        """Alpaca's `history`, `instruction` and `input`, or a plain `prompt`, or OpenAI's `input`."""
        (column, prompt), extra = self._find("prompt"), self.get("input")
        if prompt is None and extra is None:
            return None
        if prompt is None:
            inner = structure(extra)
            is_request = isinstance(inner, dict) and "messages" in inner
            return self._history() + self._turns("input", "user", inner["messages"] if is_request else extra)
        turns = self._turns("prompt", "user")
        if extra is not None:
            if not isinstance(extra, str | int):
                raise self._objection("input", "would be added to the prompt, but is not text")
            text, last = as_text(extra, "input"), turns[-1]
            # A column that is called `prompt` has often been made from the instruction and the input.
            if column.casefold() == "instruction" or text not in "".join(
                str(one["content"]) for one in turns
            ):
                if image_parts(last):
                    turns[-1] = last | {"content": [*last["content"], {"type": "text", "text": f"\n{text}"}]}
                else:
                    turns[-1] = last | {"content": f"{last['content']}\n{text}"}
        return self._history() + turns

    def _history(self) -> Messages:
        history = structure(self.get("history")) or []
        if not isinstance(history, list):
            raise self._objection("history", "is not a list of earlier turns")
        turns = []
        for entry in history:
            if isinstance(entry, list | tuple) and len(entry) == 2:
                turns += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
            else:
                turns.append(entry)
        return self._messages(turns, "history") if turns else []

    def _whole(self) -> Messages | None:
        if (value := self.get("messages")) is None:
            return None
        messages = self._messages(parsed(value, "messages"), "messages")
        if any(turn not in messages for turn in self._history()):
            raise self._objection("history", "has turns that are not among the messages")
        return messages

    def conversation(self) -> Messages:
        mask = self.get(MASK)
        if messages := self._whole():
            if messages[-1]["role"] != "assistant" and self.get("response") is not None:
                messages += self._answer("response")
        elif messages := self._prompt():
            if self._find("response")[0] == "completion" and mask is None:
                # In TRL's layout the prompt is only context, also where the assistant speaks in it.
                messages = [one | {"weight": 0} if is_trained(one) else one for one in messages]
            messages += self._answer("response")
        else:
            raise self._lacking("messages", "prompt")
        roles = [message["role"] for message in messages]
        if "assistant" not in roles:
            raise InvalidInput(f"no message has the role 'assistant'; the roles are {brief(roles)}")
        return messages if mask is None else with_mask(messages, mask)

    def preference(self) -> tuple[Messages, list[Messages]]:
        sides = [self._answer(side) for side in ("chosen", "rejected")]
        # Many data sets repeat the prompt in both conversations, with or without a column for it.
        shared = 0
        while all(shared < len(side) - 1 for side in sides) and sides[0][shared] == sides[1][shared]:
            shared += 1
        prompt: Messages | None
        if role_of(sides[0][0]) in ("system", "user") and shared:
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
            given = (
                self._turns("prompt", "user") if self._find("prompt")[0] not in ("", "instruction") else []
            )
            if any(message not in prompt for message in given):
                raise InvalidInput("the prompt differs from the one with which chosen and rejected begin")
        else:
            prompt = self._context()
        if prompt is None:
            raise self._lacking("prompt")
        if any(side[0]["role"] != "assistant" for side in sides):
            raise InvalidInput(
                "chosen and rejected must both go on from one prompt with the assistant's turn"
            )
        if prompt[-1] in (sides[0][-1], sides[1][-1]):
            raise InvalidInput("the prompt already ends with one of the two answers")
        return prompt, sides

    def with_system(self, messages: Messages) -> Messages:
        system = None if (given := self.get("system")) is None else as_text(given, "system")
        if role_of(messages[0]) == "system":
            if system not in (None, messages[0]["content"]):
                raise InvalidInput("the row has one system prompt in its messages, and another in a column")
            return messages
        return [{"role": "system", "content": system}, *messages] if system else messages
