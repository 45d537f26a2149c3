"""Rows from files, folders and data sets."""
