"""Requests over plain NATS, which nothing retries."""

import asyncio

import nats


def ask_once(url, requests):
    """Send a message to each subject of a dict, side by side, and return the replies."""

    async def ask():
        async with await nats.connect(url) as client:
            replies = await asyncio.gather(*(client.request(*request, 60) for request in requests.items()))
        return [reply.data for reply in replies]

    return asyncio.run(ask())
