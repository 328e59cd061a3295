from types import SimpleNamespace

import pytest

from tercet.errors import TercetError
from tercet_buffer.db.store import Store


def test_sqlite_is_refused_on_a_network_file_system(project, monkeypatch):
    project.run_dir.mkdir()
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(project.folder), fstype="nfs4"),
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    with pytest.raises(TercetError, match=r"network file system \(nfs4\).*buffer\.url"):
        Store(project.config())
    mounts.append(SimpleNamespace(mountpoint=str(project.run_dir), fstype="xfs"))
    Store(project.config()).close()
