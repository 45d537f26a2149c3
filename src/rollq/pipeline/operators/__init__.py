"""What an operator is, the built-in ones, and how they are found by name."""
