"""Serve mode."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "completions",
        sa.Column("serial", Serial, primary_key=True),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("opening", sa.Text(), nullable=False),
        sa.Column("untrainable", sa.Text()),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.UniqueConstraint("id", name="completions_by_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("completions_by_expiry", "completions", ["expires_at"])
    op.create_table(
        "episodes",
        sa.Column("serial", sa.Integer(), primary_key=True),
        sa.Column("task_id", sa.Text()),
        sa.Column("run_id", sa.Text()),
        sa.Column("reward", sa.Double(), nullable=False),
        sa.Column("opening", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("rewarded_at", sa.Double(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("episodes_by_state", "episodes", ["state", "task_id", "run_id"])
    op.create_table(
        "choices",
        sa.Column("completion", Serial, sa.ForeignKey("completions.serial"), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sa.Column("turn_key", sa.Text()),
        sa.Column("episode", sa.Integer(), sa.ForeignKey("episodes.serial")),
    )
    op.create_index("choices_by_turn", "choices", ["turn_key", "completion"])
    op.create_index("choices_by_episode", "choices", ["episode"])
    op.create_table(
        "commits",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("response", sa.LargeBinary(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
    )
    op.create_table(
        "counters",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("total", sa.BigInteger(), nullable=False),
    )
