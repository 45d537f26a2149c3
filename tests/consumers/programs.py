"""Trainers and explorers for tests to run in child processes."""

import os
import socket
from functools import partial

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from rollq import EID, Consumer, ConsumerDataset, Experience, Producer, collate, new_launch

VOCABULARY = 32
CHECKPOINT_STEP = 10
LAST_STEP = 13
RUNS = 4


def join_ranks(rendezvous, rank, size):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    distributed.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=size)


def train(buffer, rank, rendezvous, checkpoint, **options):
    """Train one of two ranks up to the last step, from the checkpoint if there is one."""
    torch.set_num_threads(1)
    dataset = ConsumerDataset(buffer, name="trainer", **options)
    join_ranks(rendezvous, rank, 2)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Tanh(), nn.Linear(8, VOCABULARY))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "data": dataset}
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    policy = DistributedDataParallel(model)

    history = {}
    loader = DataLoader(dataset, batch_size=None, collate_fn=lambda batch: batch)
    for step, batch in enumerate(loader, done + 1):
        padded = collate(batch, pad_token_id=0)
        start = padded.prompt_length
        logits = policy(padded.tokens)[:, start - 1 : -1]
        surprise = nn.functional.cross_entropy(logits.mT, padded.tokens[:, start:], reduction="none")
        optimizer.zero_grad()
        (surprise * padded.advantages * padded.action_mask).mean().backward()
        optimizer.step()
        history[step] = {
            "number": batch.number,
            "positions": batch.positions,
            "tokens": padded.tokens.tolist(),
            "weights": nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes(),
        }
        if step == CHECKPOINT_STEP and rank == 0:
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)
        if step == LAST_STEP:
            yield history


def read_in_groups(buffer, rank, rendezvous, **options):
    """As one of four processes in two model-parallel pairs, return the positions of the first batch."""
    join_ranks(rendezvous, rank, 4)
    groups = [distributed.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    options |= {"name": "trainer", "launch": new_launch(), "process_group": groups[rank % 2]}
    with ConsumerDataset(buffer, **options) as dataset:
        dataset.state_dict()
        distributed.barrier()
        positions = next(iter(dataset)).positions
        distributed.barrier()
    return positions


def explore(tasks, rollouts, explorer, *, stop_after=None, consumer, **connection):
    """Write a group for each task, and return the questions whose group was there already."""
    repeated = []
    with (
        Consumer(tasks, batch_size=1, **consumer, **connection) as source,
        Producer(rollouts, **connection) as producer,
    ):
        for (task,) in source:
            question = task.raw_task["question"]
            rollout = partial(Experience, tokens=[question, 0], info={"explorer": explorer})
            group = [rollout(eid=EID(batch=task.epoch, task=question, run=run)) for run in range(RUNS)]
            if producer.write(group, write_id=task.key).duplicate:
                repeated.append(question)
            if question == stop_after:
                yield repeated
    yield repeated


def score(one):
    return float(one.tokens.sum() % 97)


def judge(buffer, *, freeze_after=None, **options):
    """Give rewards until the end, or stand still with an unjudged batch in hand."""
    with Consumer(buffer, reader="judge", groups=2, lease=2, **options) as consumer:
        for count, batch in enumerate(consumer):
            if count == freeze_after:
                yield count
            batch.set(reward=map(score, batch))
    yield None


def hold_a_slot(buffer, version, **options):
    with Producer(buffer, **options) as producer, producer.reserve(version, lease=1) as slot:
        yield slot.model_version
