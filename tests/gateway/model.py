"""A tiny recurrent language model with random weights, and its tokenizer and chat template."""

import json
import re

import numpy as np

# Bytes, then these. A model that samples "a" and "b" sees the one token "ab" in its next prompt.
WORDS = ["<|start|>", "<|end|>", "ab"]
START, END, VOCABULARY = 256, 257, 256 + len(WORDS)
_WORD = re.compile(f"({'|'.join(map(re.escape, WORDS))})")
_CALL = re.compile(r"<call name=(\w+)>(.*?)</call>", re.DOTALL)
LAYERS, CHOICES = 3, 2


def encode(text):
    return [
        token
        for piece in _WORD.split(text)
        for token in ([256 + WORDS.index(piece)] if piece in WORDS else piece.encode())
    ]


def spell(token):
    return bytes([token]) if token < 256 else WORDS[token - 256].encode()


def decode(tokens):
    return b"".join(spell(token) for token in tokens if token != END).decode(errors="replace")


def call(name, **arguments):
    """How the model writes a call of a tool."""
    return f"<call name={name}>{json.dumps(arguments, ensure_ascii=False)}</call>"


def render(request):
    tools = [tool["function"]["name"] for tool in request.get("tools") or ()]
    text = f"<|start|>tools\n{' '.join(tools)}<|end|>" if tools else ""
    for message in request["messages"]:
        text += f"<|start|>{message['role']}\n"
        text += f"<think>{message['reasoning_content']}</think>" if message.get("reasoning_content") else ""
        text += message["content"]
        for function in (one["function"] for one in message.get("tool_calls", ())):
            text += f"<call name={function['name']}>{function['arguments']}</call>"
        text += "<|end|>"
    return (
        text.removesuffix("<|end|>")
        if request.get("continue_final_message")
        else text + "<|start|>assistant\n"
    )


def parse(text, tools):
    """The reasoning, the text and the calls of an answer."""
    reasoning = None
    if text.startswith("<think>"):
        reasoning, _, text = text.removeprefix("<think>").partition("</think>")
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(_CALL.findall(text) if tools else ())
    ]
    return reasoning, _CALL.sub("", text) if calls else text, calls


def routed_experts(tokens):
    """A row for each token but the last, which the model never reads."""
    return (np.array(tokens[:-1])[:, None, None] + np.arange(LAYERS * CHOICES).reshape(LAYERS, CHOICES)) % 64


class Model:
    def __init__(self, width=16):
        random = np.random.default_rng(0)
        self._embedding = random.normal(size=(VOCABULARY, width))
        self._recurrence = random.normal(size=(width, width)) * 0.2
        self._head = random.normal(size=(width, VOCABULARY)) * 0.3
        # Mostly letters, and an end before long.
        self._bias = np.full(VOCABULARY, -25.0)
        self._bias[[*b"cdefghijklmnopqrstuvwxyz "]], self._bias[END] = 0, 2

    def read(self, tokens, state=None):
        state = np.zeros(len(self._recurrence)) if state is None else state
        for token in tokens:
            state = np.tanh(self._embedding[token] + state @ self._recurrence)
        return state

    def logits(self, state):
        return state @ self._head + self._bias

    def next_logprobs(self, state, temperature):
        scaled = self.logits(state) / temperature
        return scaled - np.logaddexp.reduce(scaled)

    def score(self, tokens, temperature):
        """The log-probability of each token after the first."""
        state, scores = self.read(tokens[:1]), []
        for token in tokens[1:]:
            scores.append(self.next_logprobs(state, temperature)[token])
            state = self.read([token], state)
        return np.array(scores)


MODEL = Model()
