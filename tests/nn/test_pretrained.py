import json

import httpx2
import huggingface_hub
import pytest
import torch
import transformers

from captioner.nn.pretrained import HubError, download_snapshot, get_kernel_options, load_transformer
from tests.hub import skip_if_hub_unavailable

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ARCHITECTURES = {
    "gpt2": ({}, "sdpa"),
    "bloom": ({}, "eager"),
    "gpt_neo": ({"num_layers": 1, "attention_types": [[["global"], 1]]}, "eager"),
    "gemma2": ({"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16}, "eager"),
}


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_attention_follows_the_architecture_and_never_the_repository(tmp_path, model_type, key):
    options, expected = ARCHITECTURES[model_type]
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **options)
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    reference.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text()) | {key: "no_such_kernel"}
    (tmp_path / "config.json").write_text(json.dumps(settings))

    model = load_transformer("AutoModelForCausalLM", tmp_path)
    assert model.config._attn_implementation == expected
    tokens = torch.arange(6)[None]
    torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, **get_kernel_options(config))
    assert model.config._attn_implementation == expected


def test_a_nested_config_cannot_name_a_kernel(tmp_path):
    sizes = {**SIZES, "intermediate_size": 16}
    config = transformers.SiglipConfig(text_config=sizes, vision_config={**sizes, "image_size": 16})
    transformers.SiglipModel(config).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["vision_config"]["attn_implementation"] = "no_such_kernel"
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert load_transformer("SiglipVisionModel", tmp_path).config._attn_implementation == "sdpa"
    assert load_transformer("SiglipModel", tmp_path).vision_model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    "error", [httpx2.ReadTimeout("timed out"), httpx2.ProxyError("refused"), RuntimeError("Xet"), OSError("disk")]
)
def test_a_download_error_gives_a_short_message(monkeypatch, error):
    def raise_error(*args, **kwargs):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_error)
    with pytest.raises(HubError, match=f"'owner/model'.*{type(error).__name__} for config.json"):
        download_snapshot("owner/model", None)


@pytest.mark.parametrize(("ci_value", "expected"), [("true", HubError), ("", pytest.skip.Exception)])
def test_a_hub_error_fails_a_test_only_in_ci(monkeypatch, ci_value, expected):
    monkeypatch.setenv("CI", ci_value)
    with pytest.raises((HubError, pytest.skip.Exception)) as raised, skip_if_hub_unavailable():
        raise HubError("timed out")
    assert raised.type is expected
