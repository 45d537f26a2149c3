"""The client that trainers read with, sample strategies, and collation."""
