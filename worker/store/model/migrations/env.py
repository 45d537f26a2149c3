"""Alembic's entry point. The worker calls it at start, inside its own transaction and lock."""

from alembic import context

from rollq.worker.store.db.base import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
