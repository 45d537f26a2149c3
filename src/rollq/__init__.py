"""rollq."""
