"""Real servers for tests, each on a free loopback port."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
lazy import psycopg

TOOLS = Path(__file__).resolve().parents[2] / ".tools"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_program(name):
    """Return the path of `name` in `.tools/bin`, or else on PATH. Skip the test if it is missing."""
    return (
        shutil.which(name, path=TOOLS / "bin")
        or shutil.which(name)
        or pytest.skip(f"{name} is not installed")
    )


def wait_for(condition, timeout=60):
    """Poll `condition` for up to `timeout` seconds and return its first truthy result. OSError is retried."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
        except OSError as error:
            result = error
        assert time.monotonic() < deadline, f"condition still returns {result!r} after {timeout} s"
        time.sleep(0.1)


class PostgresServer:
    def __init__(self, directory):
        self.bin_directory = Path(
            subprocess.check_output([find_program("pg_config"), "--bindir"], text=True).strip()
        )
        if not (self.bin_directory / "initdb").exists():
            pytest.skip("the PostgreSQL server is not installed")
        self.directory = directory
        self.port = find_free_port()
        self.database_count = 0
        self.user = "nobody" if os.geteuid() == 0 else None  # initdb refuses root
        if self.user:
            shutil.chown(directory, self.user)
        self._run_tool("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-sync")

    def _run_tool(self, name, *arguments):
        command = [self.bin_directory / name, "-D", "data", *arguments]
        subprocess.run(command, cwd=self.directory, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -k {self.directory} -c listen_addresses=127.0.0.1 -c fsync=off"
        self._run_tool("pg_ctl", "-l", "log", "-w", "-o", options, "start")

    def stop(self):
        self._run_tool("pg_ctl", "-m", "fast", "-w", "stop")

    def create_database(self):
        """Create an empty database and return its URL."""
        self.database_count += 1
        server_url = f"postgresql://postgres@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE test{self.database_count}")
        return f"{server_url}/test{self.database_count}"


@contextmanager
def run_postgres(parent_directory=None):
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        server = PostgresServer(directory)
        server.start()
        try:
            yield server
        finally:
            server.stop()
