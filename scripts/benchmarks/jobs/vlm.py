"""Fine-tuning a vision-language model beside TRL's SFTTrainer, and captioning with one beside `generate`.

Both sides have the same model, processor settings, adapters, precision and images in a batch. Imports are not timed.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.context import DEVICE, BenchmarkContext, time_call
from benchmarks.datasets import CAPTIONS_PER_IMAGE, generate_captions, generate_photos
from benchmarks.tables import print_header, print_row
from captioner import Captioner, cli
from captioner.config.composition import compose
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.runtime.devices import get_fast_dtype
from captioner.vision.image_files import find_images
from captioner.vlm.families import DEFAULT_PROMPT
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.source import resolve_source

EPOCH_COUNT, MAX_CAPTION_LENGTH, TRAINING_IMAGE_COUNT, NEW_IMAGE_COUNT = 3, 20, 250, 200
GENERATE_BATCH_SIZE = 24 if DEVICE.type == "cpu" else 100
DTYPE = get_fast_dtype(DEVICE)
COLUMNS = ("captioner", "peer", "speed-up", "captioner, CPU seconds", "peer, CPU seconds", "speed-up")

Cost = tuple[float, float]  # wall seconds, and CPU seconds


def measure_fine_tuning(context: BenchmarkContext) -> None:
    examples = get_examples(context, context.arguments.vlm_images or TRAINING_IMAGE_COUNT)
    print_header(f"{EPOCH_COUNT} epochs on {len(examples)} images beside SFTTrainer, seconds", *COLUMNS)
    for caption_count in (1, CAPTIONS_PER_IMAGE):
        table = context.make_directory() / "captions.jsonl"
        rows = (
            {"image": str(path), "caption": caption}
            for path, captions in examples
            for caption in captions[:caption_count]
        )
        table.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        overrides = [
            *("experiment=vlm", f"vlm.name={get_model_name(context)}", "data=table", f"data.file={table}"),
            *("data.val_share=0", "data.test_share=0"),
            *(f"trainer.max_epochs={EPOCH_COUNT}", "trainer.limit_val_batches=0", "trainer.enable_progress_bar=false"),
        ]
        compare_costs(
            context,
            f"captions an image: {caption_count}",
            partial(time_own_training, context, overrides),
            partial(time_peer_training, context, overrides, table, caption_count),
        )


def measure_captioning(context: BenchmarkContext) -> None:
    paths = [path for path, _ in get_examples(context, context.arguments.vlm_images or NEW_IMAGE_COUNT)]
    print_header(f"captioning {len(paths)} new images beside `generate`, seconds", *COLUMNS)
    os.environ["CAPTIONER_CACHE"] = str(context.make_directory())
    for beam_size in (1, 3):
        timers = (
            partial(context.run_in_worker, time_captioning, load, get_model_name(context), paths, beam_size)
            for load in (load_own_captioner, load_peer_captioner)
        )
        compare_costs(context, "greedy" if beam_size == 1 else f"beam {beam_size}", *timers)


def compare_costs(context: BenchmarkContext, name: str, *timers: Callable[[], Cost]) -> None:
    """Print the median costs of captioner's timer and of the peer's, over alternating rounds."""
    own, peer = np.median([[timer() for timer in timers] for _ in range(context.arguments.rounds)], 0).tolist()
    print_row(name, *(cell for pair in zip(own, peer, strict=True) for cell in (*pair, f"{pair[1] / pair[0]:.1f}x")))


def measure_cost(function: Callable[..., object], *arguments: Any) -> Cost:
    cpu_start = sum(os.times()[:4])
    return time_call(function, *arguments), sum(os.times()[:4]) - cpu_start


@cache
def get_examples(context: BenchmarkContext, image_count: int) -> list[tuple[Path, list[str]]]:
    """Return the first training images of Flickr8k with their captions, or generated ones."""
    if root := context.arguments.flickr8k:
        corpus = read_corpus(compose("train", ["data=flickr8k", f"data.root={root}"]).data)
        examples = Split.from_corpus(corpus, "train").examples[:image_count]
        return [(example.path, list(example.captions)) for example in examples]
    paths = find_images([generate_photos(context, (640, 480), image_count)])
    return list(zip(paths, generate_captions(image_count, 2600), strict=True))


@cache
def get_model_name(context: BenchmarkContext) -> str:
    """Return the name that `--vlm` gives, or else the directory of a random model. Its files are downloaded."""
    if context.arguments.vlm:
        return resolve_source(context.arguments.vlm).name
    from benchmarks.vlm_model import save_random_model

    captions = [text for _, texts in get_examples(context, TRAINING_IMAGE_COUNT) for text in texts]
    return str(save_random_model(context.make_directory(), [*captions, DEFAULT_PROMPT, "User: Assistant:"]))


def time_own_training(context: BenchmarkContext, overrides: list[str]) -> Cost:
    """Return the cost of `captioner train` with an empty feature store."""
    os.environ["CAPTIONER_CACHE"] = str(context.make_directory())
    for name in ("captioner.training.fit", "peft", "transformers.models.auto.processing_auto"):
        context.run_in_worker(import_quietly, name)
    return context.run_in_worker(measure_cost, cli.main, ["train", *overrides, f"run_dir={context.make_directory()}"])


def import_quietly(name: str) -> None:
    import_module(name)  # a module cannot be returned from the worker process


def time_peer_training(context: BenchmarkContext, overrides: list[str], table: Path, caption_count: int) -> Cost:
    config, source = compose("train", overrides), resolve_source(get_model_name(context))
    processor_directory = context.make_directory()
    VlmProcessor(source, config.vlm.resolution, config.vlm.tiles).processor.save_pretrained(processor_directory)
    accumulation_steps = caption_count if DEVICE.type == "cpu" else 1  # the same step in a fraction of the memory
    settings = {
        "model": str(source.directory),
        "processor": str(processor_directory),
        "table": str(table),
        "prompt": DEFAULT_PROMPT,
        "bf16": torch.bfloat16 == DTYPE,
        "lora": {
            "r": config.vlm.lora_rank,
            "lora_alpha": config.vlm.lora_alpha,
            "target_modules": r".*(text|language)_model\..*_proj",
        },
        "trainer": {
            "num_train_epochs": EPOCH_COUNT,
            "per_device_train_batch_size": config.loader.batch_size * caption_count // accumulation_steps,
            "gradient_accumulation_steps": accumulation_steps,
            "learning_rate": config.optimizer.to_dict()["lr"],
        },
    }
    path = context.make_directory() / "settings.json"
    path.write_text(json.dumps(settings))
    command = [context.arguments.trl_python, "-P", Path(__file__).parents[1] / "vlm_peer.py", path]
    if (result := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        sys.exit(f"{result.stderr}\nThe peer ended with return code {result.returncode}.")
    return tuple(json.loads(path.with_name("cost.json").read_text()))


def time_captioning(load: Callable[..., Any], name: str, paths: list[Path], beam_size: int) -> Cost:
    """Return the cost of captioning `paths` with a model that is loaded and has captioned one image."""
    return measure_cost(get_warm_captioner(load, name, paths[0]), paths, beam_size)


@cache
def get_warm_captioner(load: Callable[..., Any], name: str, path: Path) -> Any:
    caption_images = load(name)
    caption_images([path], 1)
    return caption_images


def load_own_captioner(name: str) -> Callable[[list[Path], int], list[str]]:
    captioner = Captioner.load(name)
    return lambda paths, beam_size: captioner.caption(paths, beam_size=beam_size, max_length=MAX_CAPTION_LENGTH)


def load_peer_captioner(name: str) -> Callable[[list[Path], int], list[str]]:
    from transformers import AutoModelForImageTextToText

    source = resolve_source(name)
    model = AutoModelForImageTextToText.from_pretrained(source.directory, dtype=DTYPE).to(DEVICE)
    processor = VlmProcessor(source).processor  # transformers' own, set to one tile
    processor.tokenizer.padding_side = "left"
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": DEFAULT_PROMPT}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)

    def caption_images(paths: list[Path], beam_size: int) -> list[str]:
        captions = []
        for batch in batched(paths, GENERATE_BATCH_SIZE):
            images = [[Image.open(path).convert("RGB")] for path in batch]
            inputs = processor(images=images, text=[text] * len(batch), padding=True, return_tensors="pt").to(DEVICE)
            ids = model.generate(**inputs, num_beams=beam_size, do_sample=False, max_new_tokens=MAX_CAPTION_LENGTH)
            captions += processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return captions

    return caption_images
