"""Experiences and tasks, and the records that they are stored as. No I/O."""
