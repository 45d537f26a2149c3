"""Run two explorers, three judges, a teacher and a trainer on one buffer."""

import argparse
import contextlib
from concurrent.futures import ThreadPoolExecutor

import roles
import torch

import rollq


def run(steps, url):
    connection, weights = {"url": url, "timeout": 60}, roles.Weights()
    # Threads keep the example short. Apart from the weights, the roles share nothing but the buffer.
    with rollq.Admin(**connection) as admin, ThreadPoolExecutor(6) as threads:
        admin.create_buffer(roles.BUFFER)
        explorers = [threads.submit(roles.explore, name, weights, **connection) for name in ("a", "b")]
        judges = [threads.submit(roles.judge, **connection) for _ in range(3)]
        teacher = threads.submit(roles.teach, **connection)
        try:
            for step, reward in enumerate(roles.train(steps, weights, **connection), 1):
                print(f"step {step}: reward {reward:.2f}", flush=True)
        finally:
            # Explorers get no more slots, and the readers stop once they have seen everything.
            admin.end(roles.BUFFER.name)
        for explorer in explorers:
            explorer.result()
        scored = " + ".join(str(judge.result()) for judge in judges)
        print(f"The judges scored {scored} rollouts, and the teacher {teacher.result()}.")
        stats = admin.stats(roles.BUFFER.name)
        print(f"Of {stats.written} written, {stats.consumed} were trained on and {stats.wasted} went stale.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="training steps (default: %(default)s)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with contextlib.suppress(KeyboardInterrupt), rollq.local() as service:
        run(args.steps, service.url)
