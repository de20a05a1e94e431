"""What an export must not reveal, and the damaged or edited exports that must be refused."""

import copy
import itertools
import json
import math
import random
import shutil
import subprocess
import sys
import tarfile
from html.parser import HTMLParser
from pathlib import Path

import markdown
import pytest
import safetensors.torch
import torch
from markdown_it import MarkdownIt

from captioner import Captioner, UserError
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.checkpoints.export import files
from captioner.checkpoints.export.files import write_export
from captioner.checkpoints.export.model_card import render_model_card
from captioner.cli import main
from captioner.metrics.ngrams import NgramTable
from captioner.storage.digests import compute_file_digests
from tests.runs import run_failing_command

EXPORT_FILES = ["README.md", "config.json", "model.safetensors", "trained_on.json", "vocabulary.json"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parents[1] / "released" / "artifacts.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def export_directory(released, tmp_path):
    main(["export", str(released / "exports/lstm"), str(tmp_path / "export")])
    return tmp_path / "export"


def load_content(released, run_name):
    return copy.deepcopy(Checkpoint.load(released / "finished" / run_name).to_plain())


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def edit_manifest(directory, dotted_key, value):
    manifest = json.loads((directory / "config.json").read_text())
    *groups, key = dotted_key.split(".")
    section = manifest
    for group in groups:
        section = section[group]
    section[key] = value
    manifest["checksums"]["config.json"] = None
    (directory / "config.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", EXPORT_FILES[1:])
def test_a_flipped_bit_is_refused_unless_it_changes_no_value(export_directory, name):
    path, rng = export_directory / name, random.Random(0)
    original = path.read_bytes()
    for offset in rng.sample(range(len(original)), 100):
        content = bytearray(original)
        content[offset] ^= 1 << rng.randrange(8)
        path.write_bytes(content)
        try:
            Checkpoint.load(export_directory)
        except UserError:
            continue
        assert json.loads(content) == json.loads(original)


def test_converted_line_endings_and_an_edited_card_are_not_damage(export_directory):
    expected = Checkpoint.load(export_directory).state_dict
    for path in export_directory.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (export_directory / "README.md").write_text("My model")
    torch.testing.assert_close(Checkpoint.load(export_directory).state_dict, expected)


def test_infinite_config_value_is_exported_as_strict_json(released, tmp_path):
    content = load_content(released, "transformer")
    content["config"]["trainer"]["gradient_clip_val"] = math.inf
    content["config"]["alignment"]["phrase_beta"] = math.inf
    write_export(tmp_path, content, {})
    json.loads((tmp_path / "config.json").read_text(), parse_constant=pytest.fail)
    settings = Captioner.load(tmp_path).checkpoint.settings
    assert settings.trainer.gradient_clip_val == settings.alignment.phrase_beta == sys.float_info.max


def test_reexporting_keeps_only_the_frequencies_of_single_words(released, export_directory):
    before, after = (Checkpoint.load(path) for path in (released / "exports/lstm", export_directory))
    unigrams, bigrams, *_ = NgramTable(
        list(itertools.product(range(len(before.vocabulary)), repeat=2))
    ).compute_hashes()
    counts_before, counts_after = (
        dict(zip(*checkpoint.frequencies[:2], strict=True)) for checkpoint in (before, after)
    )
    assert counts_before.keys() & set(bigrams)
    assert counts_after
    assert counts_after == {key: count for key, count in counts_before.items() if key in unigrams}
    torch.testing.assert_close(after.state_dict, before.state_dict, rtol=0, atol=0)


@pytest.mark.parametrize("run_name", ["dbm", "joint"])
def test_gibbs_chains_are_not_exported(released, tmp_path, run_name):
    content = load_content(released, run_name)
    content["state_dict"]["boltzmann_machine.chains"].fill_(1)
    write_export(tmp_path, content, {})
    exported = Checkpoint.load(tmp_path).state_dict
    expected = {name: tensor * 0 if "chains" in name else tensor for name, tensor in content["state_dict"].items()}
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)


def test_zeroed_gibbs_chains_restart_from_the_data(released):
    machine = Checkpoint.load(released / "finished/dbm/last.ckpt").build_inference_model().boltzmann_machine
    machine.restart = 0
    data = {layer: torch.ones(len(machine.chains), width) for layer, width in enumerate(machine.layer_widths)}
    torch.testing.assert_close(machine._restart_chains(torch.zeros_like(machine.chains), data), data)


def test_no_path_or_account_is_exported(released, tmp_path):
    content = load_content(released, "pretrained_lm")
    content["vocabulary"]["architecture"]["_name_or_path"] = "/home/SECRET/lm"
    content["config"]["generator"]["name"] = "../SECRET/lm"
    content["config"]["data"] |= {"files": ["/home/SECRET/a.csv", "C:\\SECRET\\b.csv"], "root": "~/SECRET"}
    content["config"] |= {"logger": {"kind": "wandb", "entity": "SECRET"}, "callbacks": {"a": {"token": "SECRET"}}}
    metrics = {"data": "d", "images": 2, "split_source": "lists in /home/SECRET/lists", "files": ["SECRET.jpg"]}
    write_export(tmp_path, content, {"val": metrics})
    assert [name for name in list_files(tmp_path) if b"SECRET" in (tmp_path / name).read_bytes()] == []


def test_only_the_files_of_the_models_own_text_tower_are_copied(released, tmp_path):
    tower = shutil.copytree(released / "models/tower", tmp_path / "tower")
    (tower / "notes.txt").write_text("private")
    content = load_content(released, "pretrained_encoder")
    content["config"]["encoder"]["name"] = str(tower)
    write_export(tmp_path / "first", content, {})
    main(["export", str(tmp_path / "first"), str(tmp_path / "second")])
    tower_files = [f"text_tower/{name}" for name in ("config.json", "model.safetensors", "tokenizer.json")]
    assert list_files(tmp_path / "second") == sorted(EXPORT_FILES + tower_files)
    assert Captioner.load(tmp_path / "second").aligner.encoder.tower.name == str(tmp_path / "second/text_tower")

    for name in ("tokenizer.json", "model.safetensors"):
        for directory in (tower, tmp_path / "second/text_tower"):
            (directory / name).write_text('"private"')
        with pytest.raises(UserError, match=r"encoder\.name"):
            write_export(tmp_path / "refused", content, {})
        assert list_files(tmp_path / "refused") == []
        with pytest.raises(UserError, match=f"{name} is damaged"):
            Checkpoint.load(tmp_path / "second")


def test_a_path_that_the_model_does_not_load_is_not_copied(released, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("private")
    content = load_content(released, "transformer")
    content["config"]["encoder"]["name"] = str(tmp_path / "private")
    content["extractor"]["regions"]["weights"] = str(tmp_path / "private/key")
    write_export(tmp_path / "export", content, {})
    assert list_files(tmp_path / "export") == EXPORT_FILES


def test_only_the_state_dict_of_the_models_own_detector_is_copied(released, tmp_path):
    from torchvision.models import get_model

    name, path = "fasterrcnn_mobilenet_v3_large_320_fpn", tmp_path / "weights.pt"
    content = load_content(released, "transformer")
    regions = {"kind": "faster_rcnn", "name": name, "count": 2, "threshold": 0.0, "weights": str(path)}
    path.write_text("private")
    for revision in (None, compute_file_digests([path])[0]):
        content["extractor"]["regions"] = regions | {"revision": revision}
        with pytest.raises(UserError, match=r"weights\.pt"):
            write_export(tmp_path / "export", content, {})
        assert list_files(tmp_path / "export") == []

    state_dict = get_model(name, weights=None, weights_backbone=None, num_classes=2).state_dict()
    torch.save({"model": state_dict, "arguments": "private"}, path)
    content["extractor"]["regions"] = regions | {"revision": compute_file_digests([path])[0]}
    write_export(tmp_path / "export", content, {})
    exported = Checkpoint.load(tmp_path / "export").extractor["regions"]
    torch.testing.assert_close(torch.load(exported["weights"]), state_dict)
    assert [exported["revision"]] == compute_file_digests([tmp_path / "export/detector.pt"])


@pytest.mark.parametrize("write_count", range(1, 7))
def test_a_killed_export_can_be_retried(released, tmp_path, monkeypatch, write_count):
    """The directory is copied just before each rename, which is the state that SIGKILL would leave."""
    source, original_replace, counter = released / "exports/lstm", Path.replace, itertools.count(1)

    def copy_then_replace(path, target):
        if target.parent == tmp_path / "complete" and next(counter) == write_count:
            shutil.copytree(target.parent, tmp_path / "killed")
        return original_replace(path, target)

    monkeypatch.setattr(Path, "replace", copy_then_replace)
    main(["export", str(source), str(tmp_path / "complete")])
    with pytest.raises(UserError):
        Checkpoint.load(tmp_path / "killed")
    (tmp_path / "killed/notes.txt").write_text("private")
    assert "not an empty directory" in run_failing_command("export", source, tmp_path / "killed")
    (tmp_path / "killed/notes.txt").unlink()
    main(["export", str(source), str(tmp_path / "killed")])
    assert list_files(tmp_path / "killed") == EXPORT_FILES
    assert (tmp_path / "killed/config.json").read_text() == (tmp_path / "complete/config.json").read_text()


def test_a_users_file_with_an_exports_name_is_kept(released, tmp_path):
    (tmp_path / "README.md").write_text("private")
    assert "not an empty directory" in run_failing_command("export", released / "exports/lstm", tmp_path)
    assert (tmp_path / "README.md").read_text() == "private"


def test_a_hub_download_includes_the_local_weights(export_directory, monkeypatch):
    edit_manifest(export_directory, "checksums", {"detector.pt": "", "../other": ""})
    requested = []

    def record_download(repository, revision, files=(), latest=False):
        requested.extend(files)
        return export_directory

    monkeypatch.setattr(files, "download_snapshot", record_download)
    files.download_export(Path("someone/model"))
    assert sorted(requested) == ["detector.pt", *EXPORT_FILES[2:]]


@pytest.mark.parametrize(
    "render_html", [MarkdownIt().enable("table").render, lambda text: markdown.markdown(text, extensions=["tables"])]
)
def test_every_field_of_the_card_stays_text(render_html):
    def parse_card(text):
        metrics = {"data": text, "images": text, "split_source": text, text: 1.0, "intervals": {text: [0.5, 1.5]}}
        manifest = {
            "config": {"generator": {"kind": text}, "data": {"kind": text}},
            "extractor": {text: {"kind": text}},
            "global_step": text,
            "scores": {text: metrics},
        }
        parser, tags, strings = HTMLParser(), [], []
        parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), strings.append
        parser.feed(render_html(render_model_card(text, manifest)))
        return tags, "".join(strings).count(" ".join(text.split()))

    assert parse_card("- <img src=x>\n\n# [a](b) | `c` *d* _e_ &amp; \\<b> ![f](g)") == parse_card("harmless")


def test_an_edited_config_is_refused(export_directory):
    path = export_directory / "config.json"
    path.write_text(path.read_text().replace('"hidden": 8', '"hidden": 200000'))
    assert "does not match its checksum" in run_failing_command("words", export_directory, "red")


def test_edited_sizes_are_refused_without_allocating_them(released, tmp_path):
    directories = []
    for run_name, key, value in [
        *(("describer", "config.generator.hidden", size) for size in (9, 200_000, 10**30, 0, -1)),
        ("describer", "config.model.word_width", 10**9),
        ("describer", "widths", [10**10, 10**10]),
        ("transformer", "config.generator.layers", 10**9),
        ("transformer", "config.generator.expansion", 10**9),
        ("dbm", "config.boltzmann.chains", 10**9),
        ("dbm", "config.boltzmann.hidden", 10**9),
    ]:
        directories.append(tmp_path / f"{key}-{len(directories)}")
        write_export(directories[-1], load_content(released, run_name), {})
        edit_manifest(directories[-1], key, value)
    program = """
import resource, sys
from captioner import Captioner, UserError
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
for directory in sys.argv[1:]:
    try:
        Captioner.load(directory, "cpu")
    except UserError as error:
        print(error)
"""
    process = subprocess.run([sys.executable, "-c", program, *directories], capture_output=True, text=True, timeout=120)
    messages = process.stdout.splitlines()
    assert len(messages) == len(directories), process.stderr
    assert all(len(message) < 300 and "alloc" not in message for message in messages), messages


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("prefix", ["generator.", "snapshots/"])
def test_non_finite_weights_are_refused(released, tmp_path, prefix, value):
    path = shutil.copytree(released / "exports/psgld", tmp_path / "export") / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    next(tensor for name, tensor in tensors.items() if name.startswith(prefix)).view(-1)[0] = value
    path.write_bytes(safetensors.torch.save(tensors))
    with pytest.raises(UserError, match="NaN or infinite"):
        Captioner.load(path.parent)
