"""Turning rows into tasks and experiences, and storing each once."""
