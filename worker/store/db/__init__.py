"""SQLite and PostgreSQL behind one interface. Nothing here knows what the tables mean."""
