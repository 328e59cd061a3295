"""Alembic's entry point. `Store` passes in the connection, with its transaction already open."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True, transactional_ddl=True)
context.run_migrations()
