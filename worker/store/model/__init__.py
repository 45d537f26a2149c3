"""What is stored, what follows from it, and the ledger that keeps the two in step."""
