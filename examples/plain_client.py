"""Publish experiences and request a batch with nothing but NATS and msgpack, as docs/protocol.md describes.

Start `rollq serve`, then run this file.
"""

import asyncio
import json
import os
import struct
import uuid

import nats
from msgspec import msgpack

BUFFER = "plain"
FORMATS = {"int32": "i", "float32": "f", "bool": "?"}


def elements(tensor):
    """A tensor's values as a flat list, in any of its three encodings."""
    data = tensor["data"]
    if "high" in tensor:
        values = list(struct.unpack(f"<{len(data) // 2}H", data))
        for index in range(len(values)):
            for bit, byte in enumerate(tensor["high"][index // 8 :: (len(values) + 7) // 8], 16):
                values[index] |= (byte >> (7 - index % 8) & 1) << bit
        return values
    values = [value for (value,) in struct.iter_unpack("<" + FORMATS[tensor["dtype"]], data)]
    if "runs" in tensor:
        lengths = struct.unpack(f"<{len(values)}I", tensor["runs"])
        return [value for value, length in zip(values, lengths, strict=True) for _ in range(length)]
    return values


async def main():
    client = await nats.connect(os.environ.get("ROLLQ_URL", "nats://127.0.0.1:4222"))

    async def send(verb, body):
        return (await client.request(f"rollq.v1.{BUFFER}.{verb}", msgpack.encode(body), timeout=10)).data

    async def call(verb, **body):
        reply = msgpack.decode(await send(verb, body))
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        return reply["result"]

    await call("declare", config={"name": BUFFER})

    items = [
        {
            "eid": {"batch": 1, "task": "sum", "run": run},
            "tokens": [101, 102, run],
            "prompt_length": 2,
            "logprobs": [-0.5],
            "reward": run / 4,
            "info": {"model_version": 1},
        }
        for run in range(4)
    ]
    # JetStream answers this one, in JSON.
    stored = json.loads(await send("publish", {"write_id": uuid.uuid4().hex, "items": items}))
    if "error" in stored:
        raise RuntimeError(stored["error"]["description"])

    joined = await call("join")
    consumer, number = joined["consumer"], joined["next"]
    batch = {"status": "waiting"}
    while batch["status"] == "waiting":
        batch = await call("read", consumer=consumer, number=number, size=4, wait=4)

    positions = [entry[0] for entry in batch["items"]]
    # A batch that fits one message comes with its records. Others are fetched, a message's worth at a time.
    records = batch["records"] or [
        (await call("fetch", buffer_id=batch["buffer_id"], positions=[position]))["records"][0]
        for position in positions
    ]
    for position, record in zip(positions, records, strict=True):
        experience = msgpack.decode(record[9:])
        print(f"position {position}: tokens {elements(experience['tokens'])}, reward {experience['reward']}")

    await call("leave", consumer=consumer, ack=[number])
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())
