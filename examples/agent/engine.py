"""A small inference engine in vLLM's dialect, which loads new weights when the trainer tells it to."""

import json
import socket

import torch
from aiohttp import web
from policy import CALLS, WORDS, Policy, encode

policy, routes, serving = Policy(), web.RouteTableDef(), {"label": "untrained"}


@routes.get("/v1/models")
async def models(_):
    return web.json_response({"data": [{"id": "policy", "owned_by": "vllm"}]})


@routes.post("/v1/chat/completions")
async def chat(request):
    asked = await request.json()
    prompt = encode(asked["messages"])
    with torch.no_grad():
        logprobs = policy(torch.tensor(prompt), asked["temperature"])[-1]
    token = torch.multinomial(logprobs.exp(), 1).item()
    message = {"role": "assistant", "content": WORDS[token]}
    if box := CALLS.get(WORDS[token]):
        function = {"name": "open_box", "arguments": json.dumps({"box": box})}
        message |= {"content": None, "tool_calls": [{"id": "call", "type": "function", "function": function}]}
    likeliest = [{"logprob": value} for value in logprobs.topk(asked["top_logprobs"]).values.tolist()]
    choice = {
        "message": message,
        "finish_reason": "stop",
        "token_ids": [token],
        "logprobs": {"content": [{"logprob": logprobs[token].item(), "top_logprobs": likeliest}]},
        "weight_versions": [{"version": serving["label"], "start": 0, "end": 1}],
    }
    return web.json_response({"prompt_token_ids": prompt, "choices": [choice]})


@routes.post("/weights")
async def update(request):
    asked = await request.json()
    if "path" in asked:
        policy.load_state_dict(torch.load(asked["path"]))
    serving["label"] = asked["label"]
    return web.json_response({})


if __name__ == "__main__":
    torch.set_num_threads(1)
    app, listener = web.Application(), socket.create_server(("127.0.0.1", 0))
    app.add_routes(routes)
    print(f"engine ready at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, print=None)
