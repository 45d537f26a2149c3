"""Consumers and their batches."""
