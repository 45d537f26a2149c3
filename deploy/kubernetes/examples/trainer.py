"""Stands in for a trainer: reads what the example explorers publish."""

from statistics import mean

from rollq import Consumer

# Under this name, a restarted pod carries on where the last one stopped.
with Consumer("train", name="example-trainer", batch_size=16, max_batches=4) as consumer:
    for batch in consumer:
        print(f"batch {batch.number}: mean reward {mean(one.reward for one in batch):.2f}")
