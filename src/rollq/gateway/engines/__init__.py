"""Inference engines: their dialects, finding out what one is, and choosing among them."""
