"""Taking items in."""
