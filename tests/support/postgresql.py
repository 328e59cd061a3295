"""A real PostgreSQL server in a temporary folder."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

from support.projects import wait_for
from tercet.launch import machine


@contextmanager
def postgresql_server():
    """Yields a function that makes an empty database and returns its URL."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "PostgreSQL is not installed; `make test` installs it"
    port, user = next(machine.free_ports()), "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    url = f"postgresql://tercet@127.0.0.1:{port}"

    def execute(statement):
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            return connection.execute(statement)

    def answers():
        try:
            return execute("SELECT 1")
        except psycopg.OperationalError:
            return False

    def new_database():
        execute(f"CREATE DATABASE {(name := f'test_{uuid.uuid4().hex}')}")
        return f"{url}/{name}"

    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        quiet = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([initdb, "-D", "data", "-U", "tercet", "-A", "trust", "-E", "UTF8", "-N"], check=True, **quiet)
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with subprocess.Popen([Path(initdb).with_name("postgres"), *options], **quiet) as server:
            try:
                wait_for(answers, "PostgreSQL")
                yield new_database
            finally:
                server.send_signal(3)  # its immediate shutdown
