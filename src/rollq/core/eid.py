"""Pickles made with rollq 0.1 name this module."""

from rollq.items.eid import EID

__all__ = ["EID"]
