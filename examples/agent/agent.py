"""An ordinary tool-using agent. It knows nothing of rollq, of tokens or of training."""

import json

from openai import OpenAI

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "open_box",
            "description": "Look at the colour of the ball in a box.",
            "parameters": {"type": "object", "properties": {"box": {"type": "string"}}, "required": ["box"]},
        },
    }
]


def ask(client: OpenAI, question, open_box, turns=2):
    """The model's answer, or None if it has not come to one."""
    messages = [{"role": "user", "content": question}]
    for _ in range(turns):
        message = (
            client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
        )
        if not message.tool_calls:
            return message.content
        messages.append(message.to_dict())
        for call in message.tool_calls:
            result = open_box(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None
