"""How the run was scored, from each start that changed it."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "scorings",
        sa.Column("serial", sa.Integer(), primary_key=True),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("digests", sa.JSON(), nullable=False),
    )
