"""Handing items out, in numbered batches."""
