"""Image files under their hashes, and what names them."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "images",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("touched_at", sa.Double()),
    )
    op.create_index("images_by_touch", "images", ["touched_at"])
    op.create_table(
        "image_files",
        sa.Column("digest", sa.Text(), sa.ForeignKey("images.digest"), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "image_uses",
        sa.Column("holder", sa.Text(), primary_key=True),
        sa.Column("serial", sa.BigInteger(), primary_key=True),
        sa.Column("digest", sa.Text(), sa.ForeignKey("images.digest"), primary_key=True),
    )
    op.create_index("image_uses_by_digest", "image_uses", ["digest"])
