"""The record that the members of a group share, which is version 2 of the stored form. Needs no torch."""
