"""The bytes of records: in pieces in the database, or in the objects of a payload store."""
