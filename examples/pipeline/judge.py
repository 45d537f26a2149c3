"""An async operator. A real one would call a reward model where this one sleeps."""

import asyncio

from rollq import Operator


class Judge(Operator):
    async def process(self, experiences):
        rewards = await asyncio.gather(*map(self.score, experiences))
        for one, reward in zip(experiences, rewards, strict=True):
            one.reward = reward
        return experiences, {}

    async def score(self, experience):
        await asyncio.sleep(0.3)
        return float(experience.info["answer"] in experience.response_text)
