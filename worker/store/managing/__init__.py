"""Declaring, amending, reporting on and cleaning up buffers."""
