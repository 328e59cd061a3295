"""What an explorer on another host needs: where the trainer is, and which bytes a version has."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("run", sa.Column("trainer_address", sa.Text()))
    op.add_column("snapshots", sa.Column("checksum", sa.Text()))
