"""Trains by GRPO on the explorers' rollouts. Run it again to resume from its last checkpoint."""

import os
from pathlib import Path
from statistics import fmean

import common
import torch

import rollq

CLIP = 0.2


def declare(args):
    sums = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(20) for b in range(20)]
    rollq.load("sums", sums, kind="task")  # On a resume this stores nothing.
    return rollq.Experiment(
        args.experiment,
        tasks="sums",
        group_size=args.runs,
        groups_per_step=args.groups,
        max_staleness=args.max_staleness,
        epochs=None,
        retention_bytes=2**30,
    )


def save(state, path):
    """Replace a file in one step, so that neither a reader nor a crash sees half of it."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def publish(trainer, step, model, folder, max_staleness):
    save(model.state_dict(), path := folder.resolve() / f"weights-{step}.pt")
    trainer.publish(step, path)
    # Every group of an older version has been trained on, so no explorer needs its weights.
    for old in folder.glob("weights-*.pt"):
        if int(old.stem.removeprefix("weights-")) < step - max_staleness:
            old.unlink()


def learn(model, optimizer, batch, max_tokens):
    """Take one step, with one microbatch in memory at a time. Returns the norm of the gradient."""
    for microbatch in batch.microbatches(max_tokens):
        packed = microbatch.to(model.device)
        [at] = packed.action_mask.nonzero(as_tuple=True)
        logits = model(**packed.model_inputs(), logits_to_keep=at - 1).logits[0]
        logprobs = logits.log_softmax(-1).gather(-1, packed.tokens[at, None])[:, 0]
        ratio, advantages = (logprobs - packed.logprobs[at]).exp(), packed.advantages[at]
        gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        (-gain.sum() / batch.trained_tokens).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--folder", type=Path, default="grpo-run", help="explorers read the weights here")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop after")
    parser.add_argument("--groups", type=int, default=8, help="prompts in a batch")
    parser.add_argument("--runs", type=int, default=8, help="answers to each prompt")
    parser.add_argument("--max-tokens", type=int, default=512, help="in a microbatch")
    parser.add_argument("--max-staleness", type=int, default=2, help="how many versions old a rollout may be")
    parser.add_argument("--learning-rate", type=float, default=2e-6, help="for AdamW")
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    model = common.load_model(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    step, parts = 0, {"model": model, "optimizer": optimizer}
    if (checkpoint := args.folder / "checkpoint.pt").exists():
        saved = torch.load(checkpoint, map_location="cpu")
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved.pop(name))
        print(f"resumed after step {step}", flush=True)

    with declare(args) as experiment, experiment.trainer(step, prefetch=1) as trainer:
        # An experiment keeps its settings, whatever flags a resume has.
        max_staleness = experiment.config().max_staleness
        publish(trainer, step, model, args.folder, max_staleness)
        print(f"training {experiment.name}; explorers can start", flush=True)
        while step < args.steps:
            batch = trainer.read()
            norm, step = learn(model, optimizer, batch, args.max_tokens), batch.step
            publish(trainer, step, model, args.folder, max_staleness)
            versions = [rollout.info["model_version"] for rollout in batch]
            print(
                f"step {step}: versions {min(versions)} to {max(versions)}, "
                f"reward {fmean(batch.rewards['sums']):.3f}, gradient norm {norm:.6f}",
                flush=True,
            )
            if step % args.save_every == 0 or step == args.steps:
                save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)
                trainer.saved(step)


if __name__ == "__main__":
    main()
