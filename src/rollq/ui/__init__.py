"""Showing buffers to people: the web viewer, and what it shares with the commands that look."""
