"""Taking in writes."""
