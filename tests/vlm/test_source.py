import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch

from captioner.errors import UserError
from captioner.vlm.loading import load_generator
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.source import resolve_source
from captioner.vlm.tuning import TuningOptions
from tests.hub import skip_if_hub_unavailable
from tests.vlm.oracle import (
    IMAGES,
    compute_loss,
    make_inputs,
    process_example,
)


@pytest.fixture
def model_directory(get_processor, tmp_path):
    return shutil.copytree(get_processor("idefics3").source.directory, tmp_path / "model")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def compute_directory_loss(directory, fast_path=True):
    generator = load_generator(VlmProcessor(resolve_source(str(directory))), TuningOptions("none"), fast_path=fast_path)
    return compute_loss(generator.eval(), make_inputs(generator))


def test_a_directory_is_pinned_by_its_model_files(model_directory):
    revision = resolve_source(str(model_directory)).revision
    (model_directory / "README.md").write_text("A note.")
    assert resolve_source(str(model_directory), revision).revision == revision
    with (model_directory / "model.safetensors").open("ab") as file:
        file.write(b"0")
    with pytest.raises(UserError, match="has changed"):
        resolve_source(str(model_directory), revision)
    with pytest.raises(UserError, match="Cannot load the weights"):
        compute_directory_loss(model_directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "not an image-text-to-text"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "never run"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "unquantized"),
    ],
)
def test_an_unsupported_config_is_refused(model_directory, changes, message):
    update_json(model_directory / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        resolve_source(str(model_directory))


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors", "processor_config.json"])
def test_a_missing_file_is_reported(model_directory, file_name):
    (model_directory / file_name).unlink()
    with pytest.raises(UserError, match=r"vlm\.name"):
        compute_directory_loss(model_directory)


@pytest.mark.parametrize("fast_path", [True, False])
def test_code_and_kernels_that_a_model_names_are_ignored(model_directory, tmp_path, fast_path):
    expected, marker = compute_directory_loss(model_directory, fast_path), tmp_path / "imported"
    (model_directory / "custom_generate").mkdir()
    for name in ("code.py", "custom_generate/generate.py"):
        (model_directory / name).write_text(f"open({str(marker)!r}, 'w').close()")
    config = json.loads((model_directory / "config.json").read_text())
    kernel = {"attn_implementation": f"{tmp_path.name}/kernel", "_attn_implementation": f"{tmp_path.name}/kernel"}
    classes = dict.fromkeys(("AutoConfig", "AutoModelForImageTextToText", "AutoProcessor"), "code.Class")
    sections = {name: config[name] | kernel for name in ("text_config", "vision_config")}
    update_json(model_directory / "config.json", auto_map=classes, **kernel, **sections)
    update_json(model_directory / "processor_config.json", auto_map=classes)
    assert compute_directory_loss(model_directory, fast_path) == expected
    assert not marker.exists()


def test_weights_in_torch_format_load(model_directory):
    expected, path = compute_directory_loss(model_directory), model_directory / "model.safetensors"
    torch.save(safetensors.torch.load_file(path), model_directory / "pytorch_model.bin")
    path.unlink()
    assert compute_directory_loss(model_directory) == expected


def test_a_repository_is_downloaded_once_at_one_commit_without_its_code(model_directory, tmp_path, monkeypatch):
    snapshot, requests = tmp_path / ("c" * 40), []
    snapshot.mkdir()
    expected = sorted(path.name for path in model_directory.iterdir())

    def download_file(_, name, revision):
        requests.append((name, revision))
        return str(shutil.copy(model_directory / name, snapshot))

    def find_cached_file(_, name, revision):
        return str(snapshot / name) if (snapshot / name).exists() else None

    file_names = [*expected, "modeling.py", "pytorch_model.bin", "onnx/config.json"]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", find_cached_file)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: file_names)
    assert resolve_source("owner/model") == ("owner/model", snapshot.name, snapshot)
    assert sorted(name for name, _ in requests) == expected
    assert {revision for _, revision in requests[1:]} == {snapshot.name}
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert resolve_source("owner/model", snapshot.name).directory == snapshot
    assert len(requests) == len(expected)


def test_smolvlm_has_the_tokens_of_its_own_chat_template():
    with skip_if_hub_unavailable():
        processor = VlmProcessor(resolve_source("HuggingFaceTB/SmolVLM-256M-Instruct"), resolution=128, tiles=2)
    prompt, caption = "Describe it.", "A dog, running."
    generator = load_generator(processor, TuningOptions("none"))
    caption_ids = generator._to_model_ids(torch.tensor(processor.vocabulary.encode_text(caption)))
    image, prompt_ids = processor.process_image(IMAGES[0]), processor.encode_prompt(prompt)
    actual = processor.build_model_inputs(image, prompt_ids, caption_ids)["input_ids"]
    expected = process_example(processor.processor, "idefics3", IMAGES[0], prompt, caption)["input_ids"]
    assert actual.tolist() == expected[:, :-1].tolist()  # a line break follows the end token
