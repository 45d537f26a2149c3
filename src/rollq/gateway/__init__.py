"""The gateway: it serves the APIs that agents speak, and stores each call as a turn of an episode."""
