"""Pickles made with rollq 0.1 name this module."""

from rollq.items.experience import CustomField, Experience

__all__ = ["CustomField", "Experience"]
