"""Test helpers: tiny runs, models and batches that need no download."""

import csv
import json
import sys

import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from captioner.cli import main
from captioner.config.composition import compose
from captioner.config.option_files import CONFIGS
from captioner.data.scenes import make_scene
from captioner.model.assembly import build_model
from captioner.storage.cache import get_cache_directory
from captioner.storage.digests import compute_digest
from captioner.structures import Batch, Captions, FeatureWidths, Regions
from captioner.text.vocabulary import END, SPECIAL_TOKENS, SubwordVocabulary, Vocabulary, split_words

COMMAND = [sys.executable, "-m", "captioner"]
WIDTHS = FeatureWidths(whole=6, box=10)
TINY = [
    "experiment=tiny",
    "trainer.accelerator=cpu",
]
CONVERGING_OVERRIDES = [
    *("data.train=600", "data.val=50", "data.test=60", "loader.batch_size=30", "model.width=64"),
    *("trainer.max_epochs=12", "trainer.check_val_every_n_epoch=4", "optimizer.lr=0.01", "trainer.precision=32-true"),
]


def list_options(group):
    """Return the name of every option of the config `group` except `none`. Contract tests run over these."""
    names = sorted(path.stem for path in (CONFIGS / group).glob("*.yaml") if path.stem != "none")
    assert names, f"no options in configs/{group}"
    return names


def run_training(run_directory, *overrides):
    """Run `captioner train` on the tiny experiment with `overrides`, and return `run_directory`."""
    main(["train", *TINY, f"run_dir={run_directory}", *add_tiny_pretrained_overrides(overrides)])
    return run_directory


def write_table(directory, captions_by_split):
    """Write four noise images for each split, all with that split's caption. Return the data overrides."""
    rows, generator = [("image", "caption", "split")], torch.Generator().manual_seed(0)
    for split, caption in captions_by_split.items():
        for index in range(4):
            pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8, generator=generator)
            Image.fromarray(pixels.numpy()).save(directory / f"{split}{index}.png")
            rows.append((f"{split}{index}.png", caption, split))
    with (directory / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return ["data=table", f"data.file={directory / 'captions.csv'}"]


def run_evaluation(run, output_directory, *overrides):
    """Run `captioner evaluate` on `run`, and return the contents of metrics.json and predictions.json."""
    main(["evaluate", str(run), f"out={output_directory}", *overrides])
    return [json.loads((output_directory / name).read_text()) for name in ("metrics.json", "predictions.json")]


def run_failing_command(*argv):
    """Run the command `argv`, assert that it exits with an error message and no traceback, and return the message."""
    with pytest.raises(SystemExit) as raised:
        main([str(argument) for argument in argv])
    assert isinstance(raised.value.code, str)
    return raised.value.code


def load_checkpoint_dict(path):
    """Return the plain dictionary stored in the checkpoint file `path`."""
    return torch.load(path, weights_only=True, map_location="cpu")


def read_metrics_rows(run_directory):
    """Return the rows of the metrics.csv in `run_directory`, as dictionaries of strings."""
    with (run_directory / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def assert_same_run(actual_directory, expected_directory):
    """Assert that two runs have bit-identical weights, and the same step counts and logs."""
    for name in ("last.ckpt", "best.ckpt"):
        actual, expected = (
            load_checkpoint_dict(directory / name) for directory in (actual_directory, expected_directory)
        )
        assert actual["global_step"] == expected["global_step"]
        torch.testing.assert_close(actual["state_dict"], expected["state_dict"], rtol=0, atol=0)
    for name in ("metrics.csv", "samples.csv"):
        assert (actual_directory / name).read_text() == (expected_directory / name).read_text()


def build_tiny_model(*overrides, word_count=8, seed=0):
    """Return an untrained tiny model in eval mode, whose words are w0, w1 and so on."""
    vocabulary = Vocabulary([f"w{index}" for index in range(word_count)])
    if "generator=pretrained_lm" in overrides:
        vocabulary = SubwordVocabulary.from_pretrained(create_language_model(vocabulary.words))
    torch.manual_seed(seed)
    return build_model(compose("train", [*TINY, *add_tiny_pretrained_overrides(overrides)]), vocabulary, WIDTHS).eval()


def add_tiny_pretrained_overrides(overrides):
    """Return `overrides` with tiny random networks as the pretrained ones, which `experiment=tiny` cannot shrink."""
    if "encoder=pretrained" in overrides:
        return [*overrides, f"encoder.name={create_text_tower()}"]
    if "generator=pretrained_lm" in overrides:
        return [*overrides, "~generator.hidden", f"generator.name={create_language_model(list_scene_words())}"]
    return list(overrides)


def list_scene_words():
    """Return the sorted words of the first 40 synthetic scenes' captions."""
    captions = (caption for index in range(40) for caption in make_scene("train", index).captions)
    return sorted({word for caption in captions for word in split_words(caption.text)})


def create_text_tower():
    """Return a directory with a tiny random SigLIP model, whose tokens are characters and which reads 48 of them."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import SiglipConfig, SiglipModel

    directory = get_cache_directory() / "tower"
    if not directory.exists():
        ids = {piece: index for index, piece in enumerate(["<pad>", "<eos>", *"?abcdefghijklmnopqrstuvwxyz0123456789"])}
        tokenizer = Tokenizer(models.BPE(ids, [], unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 1)])
        tokenizer.enable_padding(pad_id=0, pad_token="<pad>")
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = {**sizes, "vocab_size": len(ids), "max_position_embeddings": 48, "bos_token_id": 1, "eos_token_id": 1}
        torch.manual_seed(0)
        SiglipModel(SiglipConfig(text_config=text, vision_config={**sizes, "image_size": 16})).save_pretrained(
            directory
        )
        tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def create_vlm(family="idefics3"):
    """Return a directory with a tiny random vision-language model of `family`."""
    from tests.vlm.tiny_models import save_tiny_model

    directory = get_cache_directory() / f"vlm-{family}"
    return directory if directory.exists() else save_tiny_model(family, directory)


def decode_words(tokens):
    """Return the words of each caption in `tokens` [N, T] of `make_random_batch`."""
    return [
        [f"w{index - len(SPECIAL_TOKENS)}" for index in row if index >= len(SPECIAL_TOKENS)] for row in tokens.tolist()
    ]


def create_language_model(words, model_type="gpt2", **architecture):
    """Return a directory with a tiny random causal model whose tokens are `words`, then its end-of-text token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM

    directory = get_cache_directory() / f"lm-{compute_digest([words, model_type, architecture])}"
    if not directory.exists():
        ids = {word: index for index, word in enumerate([*words, "<|end|>"])}
        tokenizer = Tokenizer(models.WordLevel(ids, unk_token=words[0]))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        if model_type == "gpt2":
            architecture = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, **architecture}
        special_ids = {"bos_token_id": len(words), "eos_token_id": len(words), "pad_token_id": None}
        config = AutoConfig.for_model(model_type, vocab_size=len(ids), **special_ids, **architecture)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def make_random_batch(image_count=4, region_count=3, word_count=8, seed=0, max_captions=3):
    """Return a `Batch` of random features, with 1 to `max_captions` captions of 1 to 6 words for each image."""
    torch.manual_seed(seed)
    features = torch.randn(image_count, region_count, max(WIDTHS)).half()
    features[:, 0, WIDTHS.whole :] = 0
    corners = torch.rand(image_count, region_count, 2) / 2
    owner = torch.arange(image_count).repeat_interleave(torch.randint(1, max_captions + 1, (image_count,)))
    lengths = torch.randint(1, 7, (len(owner),)).tolist()
    rows = [
        torch.cat([len(SPECIAL_TOKENS) + torch.randint(word_count, (length,)), torch.tensor([END])])
        for length in lengths
    ]
    return Batch(
        Regions(
            features, torch.cat([corners, corners + 0.4], -1), torch.ones(image_count, region_count, dtype=torch.bool)
        ),
        Captions(pad_sequence(rows, batch_first=True), owner),
    )
