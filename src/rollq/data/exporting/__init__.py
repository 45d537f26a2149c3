"""Items as the rows of an export, and back."""
