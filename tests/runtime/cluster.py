"""Test helpers: free ports and mocked SLURM commands."""

import os
import socket


def find_free_port():
    """Return a TCP port of the loopback interface that is not in use."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def mock_commands(directory, monkeypatch, **scripts):
    """Write each of the shell `scripts` to `directory` under its name, and prepend `directory` to PATH."""
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
