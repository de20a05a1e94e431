import tarfile
from pathlib import Path

import pytest
import torch


@pytest.fixture
def artifacts(tmp_path, monkeypatch):
    """A new copy of the released artifacts, used in fp32 as they were written, with their own cache."""
    with tarfile.open(Path(__file__).with_name("artifacts.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.chdir(tmp_path / "finished")
    return tmp_path
