import json
import subprocess
import sys

import pytest
import torch

from captioner.errors import UserError
from captioner.text.vocabulary import SPECIAL_TOKENS, START
from captioner.vlm.export import export_model
from captioner.vlm.loading import load_generator
from captioner.vlm.tuning import TuningOptions
from tests.vlm.oracle import IMAGES, make_inputs, perturb_weights

LORA = TuningOptions(lora_rank=2)
# Each export's family, processor options, tuning, and whether it is merged.
EXPORTS = [
    ("idefics3", {"resolution": 16, "tiles": 2}, LORA, False),
    ("idefics3", {}, LORA._replace(train_vision=True), True),
    ("idefics3", {}, TuningOptions("full"), True),
    *(
        (family, {}, LORA, merge)
        for family in ("llava", "gemma3", "paligemma", "blip", "git")
        for merge in (False, True)
    ),
    *(
        (family, {"resolution": size}, LORA, merge)
        for family, size in [("qwen2_vl", 16), ("florence2", 32)]
        for merge in (False, True)
    ),
]
SCRIPT = """
import json, sys
sys.modules["captioner"] = None  # any import of it fails
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

image, results = Image.open(sys.argv[1]), []
for directory in sys.argv[2:]:
    model, processor = AutoModelForImageTextToText.from_pretrained(directory), AutoProcessor.from_pretrained(directory)
    text = "a dog"
    if processor.chat_template:
        messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = processor(images=image, text=text, return_tensors="pt")
        inputs.pop("labels", None)
    if model.config.model_type == "git":
        inputs = {"pixel_values": inputs["pixel_values"], "input_ids": inputs["input_ids"][:, :-1]}
    step_count = 1 + model.config.is_encoder_decoder
    output = model.generate(**inputs, max_new_tokens=step_count, output_logits=True, return_dict_in_generate=True)
    results.append(output.logits[-1][0, :60].tolist())
print(json.dumps(results))
"""


def test_plain_transformers_loads_each_export_with_the_same_logits(get_processor, tmp_path):
    IMAGES[0].save(tmp_path / "image.png")
    directories, expected = [tmp_path / str(index) for index in range(len(EXPORTS))], []
    for directory, (family, options, tuning, merge) in zip(directories, EXPORTS, strict=True):
        processor = get_processor(family, **options)
        generator = perturb_weights(load_generator(processor, tuning))
        export_model(processor, tuning, generator.state_dict(), directory, merge)
        assert (directory / "model.safetensors").exists() == merge != (directory / "adapter_config.json").exists()
        for path in set(directory.iterdir()) - {directory / "adapter_config.json"}:
            assert bytes(processor.source.directory) not in path.read_bytes()
        with torch.no_grad():
            state = generator.start(make_inputs(generator, IMAGES[:1], ["a dog"]))
            expected.append(generator.step(torch.tensor([[START]]), state)[0][0, 0, len(SPECIAL_TOKENS) :][5:60])
    command = [sys.executable, "-c", SCRIPT, tmp_path / "image.png", *directories]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert result.returncode == 0, result.stderr
    actual = torch.tensor(json.loads(result.stdout))[:, 5:]  # BERT's first five tokens are special
    torch.testing.assert_close(actual, torch.stack(expected), atol=5e-3, rtol=0)


def test_an_adapter_names_the_repository_and_its_commit(get_processor, tmp_path, monkeypatch):
    processor = get_processor("idefics3")
    monkeypatch.setattr(processor, "source", processor.source._replace(name="owner/model", revision="c" * 40))
    export_model(processor, LORA, load_generator(processor, LORA).state_dict(), tmp_path, merge=False)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", "c" * 40)


def test_weights_of_another_rank_are_refused(get_processor, tmp_path):
    processor = get_processor("idefics3")
    with pytest.raises(UserError, match="do not fit"):
        export_model(processor, TuningOptions(), load_generator(processor, LORA).state_dict(), tmp_path, merge=True)
    assert not any(tmp_path.iterdir())
