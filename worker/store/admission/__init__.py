"""What may come into a buffer, and when: capacity, holds and slots."""
