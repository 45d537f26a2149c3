"""Trains by GRPO on the explorers' rollouts. Run it again to resume from its last checkpoint."""

import os

import common
import torch

from rollq import Admin, BufferConfig, Consumer, Pace, Producer, SampleStrategy, collate, new_launch

CLIP = 0.2


def declare_buffers(args):
    sums = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(20) for b in range(20)]
    with Producer(BufferConfig(name=common.TASKS, kind="task", order="shuffle", max_uses=100)) as producer:
        producer.write(sums, write_id="sums")  # The id makes this a no-op on resume.
    with Admin() as admin:
        pace = Pace(groups_per_version=args.groups, max_staleness=args.max_staleness)
        admin.create_buffer(BufferConfig(name=common.ROLLOUTS, pace=pace, retention_bytes=2**30))
        admin.update_buffer(common.ROLLOUTS, pace=pace)  # A resume may have other flags.


def save(state, path):
    """Replace a file in one step, so that neither a reader nor a crash sees half of it."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def learn(model, optimizer, batch):
    """Take one step, with one group in memory at a time. Returns the norm of the gradient."""
    actions = sum(int(rollout.action_mask.sum()) for rollout in batch)
    for group in batch.groups:
        padded = collate(group, pad_token_id=0).to(model.device)
        ratio = (common.response_logprobs(model, padded) - padded.logprobs).exp()
        gain = torch.min(ratio * padded.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * padded.advantages)
        (-gain[padded.action_mask].sum() / actions).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=int, default=200, help="the step to stop after")
    parser.add_argument("--groups", type=int, default=8, help="prompts in a batch")
    parser.add_argument("--max-staleness", type=int, default=2, help="how many versions old a rollout may be")
    parser.add_argument("--learning-rate", type=float, default=2e-6, help="for AdamW")
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
    args = parser.parse_args()

    declare_buffers(args)
    args.folder.mkdir(parents=True, exist_ok=True)
    checkpoint, weights = args.folder / "checkpoint.pt", args.folder / "weights.pt"
    model = common.load_model(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)

    # The launch shuts out an earlier trainer that was only frozen.
    with Consumer(
        common.ROLLOUTS, name="trainer", launch=new_launch(), groups=args.groups, prefetch=1
    ) as consumer:
        strategy = SampleStrategy(consumer)
        parts = {"model": model, "optimizer": optimizer, "rollouts": strategy}

        def save_checkpoint():
            save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)

        if checkpoint.exists():
            saved = torch.load(checkpoint, map_location="cpu")
            step = saved["step"]
            for name, part in parts.items():
                part.load_state_dict(saved.pop(name))
            print(f"resumed after step {step}", flush=True)
        else:
            step = 0
            save_checkpoint()  # Even a crash before the first real checkpoint then wastes no rollout.

        while step < args.steps:
            save({"version": step, "model": model.state_dict()}, weights)
            batch, metrics, _ = strategy.sample(step)
            norm = learn(model, optimizer, batch)
            step += 1
            reward = sum(rollout.reward for rollout in batch) / len(batch)
            oldest, newest = metrics["sample/model_version/min"], metrics["sample/model_version/max"]
            print(
                f"step {step}: batch {batch.number}, versions {oldest:.0f} to {newest:.0f}, "
                f"reward {reward:.3f}, gradient norm {norm:.6f}",
                flush=True,
            )
            if step % args.save_every == 0 or step == args.steps:
                save_checkpoint()


if __name__ == "__main__":
    main()
