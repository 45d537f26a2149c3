"""A run's history as tables: SQL over a buffer or its archive, and the archive itself."""
