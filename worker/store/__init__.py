"""All lasting state, in SQL. Each operation is a plain function of a transaction or a ledger."""
