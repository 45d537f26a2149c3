"""Experiments: tasks, episodes, versions and the trainer, fitted together on one paced buffer."""
