"""GRPO on the tokens that the gateway stored."""

from statistics import fmean

import torch
import urllib3
from policy import Policy


def train(experiment, engine, folder, steps):
    """Yields the mean reward of each step."""
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)

    def publish(step):
        torch.save(policy.state_dict(), path := str(folder / f"step-{step}.pt"))
        # A version is published once the engine serves it, and only then has the id that labels it.
        urllib3.request("POST", f"{engine}/weights", json={"path": path, "label": "unpublished"})
        urllib3.request("POST", f"{engine}/weights", json={"label": trainer.publish(step, path).id})

    with experiment.trainer() as trainer:
        publish(0)
        for _ in range(steps):
            batch = trainer.read(timeout=120)
            optimizer.zero_grad()
            for branch in batch:
                tokens = branch.tokens.long()
                logprobs = policy(tokens)[:-1].gather(1, tokens[1:, None])[branch.prompt_length - 1 :, 0]
                ratio = (logprobs - branch.logprobs).exp()
                gain = torch.minimum(ratio * branch.advantages, ratio.clamp(0.8, 1.2) * branch.advantages)
                (-(gain * branch.action_mask).sum() / batch.trained_tokens).backward()
            optimizer.step()
            publish(batch.step)
            yield fmean(episode[-1].reward for episode in batch.episodes)
