"""`captioner download`, with every archive URL replaced by one of a loopback server."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from zipfile import ZipFile

import pytest

from captioner.cli import main
from captioner.data.archives import ARCHIVES, Archive
from tests.runs import run_failing_command

MEMBERS = {"Flickr8k_text.zip": "Flickr8k.token.txt", "Flickr8k_Dataset.zip": "Flicker8k_Dataset/a.jpg"}


@pytest.fixture
def served_directory(tmp_path, monkeypatch):
    directory = tmp_path / "server"
    directory.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for data_name, archives in list(ARCHIVES.items()):
        local_archives = []
        for name in (archive.url.rpartition("/")[2] for archive in archives):
            if not (directory / name).exists():
                with ZipFile(directory / name, "w") as file:
                    file.writestr(MEMBERS.get(name, f"{name}.txt"), name)
                    file.writestr("__MACOSX/._a.jpg", "")
            checksum = hashlib.md5((directory / name).read_bytes()).hexdigest()
            local_archives.append(Archive(f"http://127.0.0.1:{server.server_port}/{name}", f"md5:{checksum}"))
        monkeypatch.setitem(ARCHIVES, data_name, local_archives)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield directory
    server.shutdown()
    server.server_close()


def test_second_call_repairs_unpacked_files_without_downloading(served_directory, tmp_path, capsys):
    output_directory = tmp_path / "my data"
    main(["download", "flickr8k", str(output_directory)])
    assert f"captioner train data=flickr8k 'data.root={output_directory}'" in capsys.readouterr().out
    assert not (output_directory / "__MACOSX").exists()
    (output_directory / "Flickr8k.token.txt").write_text("Flickr8k_te")
    for archive in served_directory.iterdir():
        archive.unlink()
    main(["download", "flickr8k", str(output_directory)])
    assert {name: (output_directory / member).read_text() for name, member in MEMBERS.items()} == {
        name: name for name in MEMBERS
    }


@pytest.mark.parametrize(("name", "count"), [("coco", 4), ("karpathy", 1)])
def test_default_directory_is_named_after_the_data_set(served_directory, tmp_path, monkeypatch, name, count):
    monkeypatch.chdir(tmp_path)
    main(["download", name])
    assert len(list(tmp_path.glob(f"data/{name}/*.zip.txt"))) == count


def test_corrupt_or_missing_archive_leaves_no_files(served_directory, tmp_path):
    (served_directory / "caption_datasets.zip").write_text("<html>")
    assert "does not have the checksum" in run_failing_command("download", "karpathy", tmp_path / "out")
    (served_directory / "caption_datasets.zip").unlink()
    assert "404" in run_failing_command("download", "karpathy", tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("name", ["Flickr8k.token.txt", "Flickr8k_text.zip"])
def test_user_file_is_replaced_only_with_overwrite(served_directory, tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir()
    path.write_text("edited")
    assert "--overwrite" in run_failing_command("download", "flickr8k", path.parent)
    assert path.read_text() == "edited"
    main(["download", "flickr8k", str(path.parent), "--overwrite"])
    assert path.read_bytes() != b"edited"
