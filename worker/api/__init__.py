"""Answering requests: from NATS messages to the handler of each verb."""
