"""The embedded Prefect's SQLite file, as the server finds it when it starts."""

import logging
import os
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

from clickmill.tracking.empty_database import create_if_absent
from clickmill.workspace import Workspace
from flows.environment import prefect_database


def prepare(workspace: Workspace, temporary: bool) -> None:
    """Call this before importing Prefect, which reads its settings then."""
    path, address = prefect_database(workspace)
    if os.environ.get("PREFECT_SERVER_DATABASE_CONNECTION_URL") != address:
        return
    if temporary and not _has_automations(path):
        # Their service builds the whole application twice more.
        os.environ.setdefault("PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED", "false")
    try:
        create_if_absent(path, "prefect", migrate)
    except Exception:  # A later Prefect's migrations may need more than `migrate` gives them.
        logging.getLogger(__name__).exception("No short cut: Prefect will make its tables itself.")


def migrate(path: Path) -> None:
    """Prefect's own migrations, in memory and without its threads, in a third of the time."""
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory
    from prefect.server.database import alembic_commands, orm_models
    from sqlalchemy import create_engine

    scripts = ScriptDirectory.from_config(alembic_commands.alembic_config())
    scripts.version_locations = [str(orm_models.AioSqliteORMConfiguration().versions_dir)]
    with create_engine("sqlite://").connect() as connection, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped unsupported reflection")
        options = {"target_metadata": orm_models.Base.metadata, "transactional_ddl": True}
        context = MigrationContext.configure(connection, opts=options)
        with Operations.context(context), context.begin_transaction():
            for revision in reversed([*scripts.walk_revisions()]):
                revision.module.upgrade()
            context.stamp(scripts, "head")
        connection.exec_driver_sql("VACUUM INTO ?", (str(path),))


def _has_automations(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT 1 FROM automation").fetchone() is not None
    except sqlite3.Error:
        return True
