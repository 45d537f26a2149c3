"""Pickles made with rollq 0.1 name this module."""

from rollq.items.task import Task

__all__ = ["Task"]
