"""Adapters for training frameworks. Each imports its framework, so none is imported here."""
