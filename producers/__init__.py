"""The client that explorers write with."""
