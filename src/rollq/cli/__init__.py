"""The `rollq` command. Each command parses, then delegates."""
