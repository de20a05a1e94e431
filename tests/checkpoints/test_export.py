import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from captioner import Captioner
from captioner.cli import main
from captioner.data.reading import read_corpus
from tests.runs import run_evaluation, run_failing_command, run_training


@pytest.fixture(scope="module")
def export_directory(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    main(["export", str(shutil.copytree(run, directory / "run")), str(directory / "model")])
    return directory / "model"


@pytest.fixture(scope="module")
def image_path(run):
    return read_corpus(Captioner.load(run).checkpoint.settings.data).split("test")[0].path


def test_an_export_has_the_scores_of_its_run_and_lists_them_in_its_card(run, export_directory, tmp_path):
    actual, actual_captions = run_evaluation(export_directory, tmp_path / "export", "split=val")
    expected, expected_captions = run_evaluation(run, tmp_path / "run", "split=val")
    assert actual_captions == expected_captions
    for name in ("CIDEr", "perplexity", "recall_sum"):
        assert actual[name] == expected[name], name
    assert "novel" not in actual
    assert f"| CIDEr | {expected['CIDEr']:.4f} | [" in (export_directory / "README.md").read_text()


def test_an_export_contains_no_path(export_directory, tmp_path_factory):
    files = list(export_directory.glob("*.*"))
    assert files
    for file in files:
        assert os.fsencode(tmp_path_factory.getbasetemp()) not in file.read_bytes()


@pytest.mark.parametrize("variant", ["snapshots=thinned generator=transformer", "encoder=pretrained finetune.stages=1"])
def test_every_weight_is_exported_exactly(tmp_path, variant):
    main(["export", str(run_training(tmp_path / "run", *variant.split())), str(tmp_path / "first")])
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    actual, expected = (Captioner.load(directory).model.state_dict() for directory in (moved, tmp_path / "run"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_other_commands_accept_an_export_and_do_not_modify_it(export_directory, image_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = sorted(export_directory.rglob("*"))
    main(["evaluate", str(export_directory)])
    main(["align", str(export_directory), str(image_path), "a red circle"])
    main(["report", str(export_directory), "--out", str(tmp_path / "report.html")])
    assert '"CIDEr"' in (tmp_path / "report.html").read_text()
    assert (run_training(tmp_path / "next", f"init_from={export_directory}", "model.width=64") / "best.ckpt").exists()
    assert sorted(export_directory.rglob("*")) == before


def test_invalid_directories_are_rejected(run, export_directory, tmp_path, monkeypatch):
    assert "not an empty directory" in run_failing_command("export", run, export_directory)
    damaged = shutil.copytree(export_directory, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"")
    assert "damaged" in run_failing_command("words", damaged, "red")
    (damaged / "config.json").write_text(json.dumps({"library_name": "captioner", "format_version": 99}))
    assert "Upgrade" in run_failing_command("words", damaged, "red")
    monkeypatch.chdir(tmp_path)
    assert "There is no run" in run_failing_command("words", "damaged/typo", "red")


def test_a_hub_repository_works_then_works_offline_and_never_imports_lightning(
    run, export_directory, image_path, tmp_path
):
    requested_paths = []

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            file = export_directory / self.path.rpartition("/")[2]
            body = file.read_bytes() if self.path.startswith("/someone/model/resolve/") and file.exists() else b""
            self.send_response(200 if body else 404)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    program = f"""
import sys
from captioner.cli import main
main(["caption", "someone/model", {str(image_path)!r}])
main(["evaluate", "someone/model"])
assert "pytorch_lightning" not in sys.modules
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        for offline in ("0", "1"):
            requested_paths.clear()
            environment["HF_HUB_OFFLINE"] = offline
            process = subprocess.run(
                [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert process.returncode == 0, process.stderr
            assert Captioner.load(run).caption(image_path) in process.stdout
            assert bool(requested_paths) == (offline == "0")
        server.shutdown()
    assert list(tmp_path.glob("runs/exports/model-*/evaluation/test/metrics.json"))
