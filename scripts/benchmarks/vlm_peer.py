"""Fine-tunes a vision-language model with TRL's SFTTrainer. It imports no captioner, so any interpreter can run it.

    python vlm_peer.py SETTINGS.json

The wall and CPU seconds from loading the model to saving its adapter are written to `cost.json` beside the settings.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pyarrow
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer


def train_adapter(settings: dict, output_directory: Path) -> None:
    question = [{"role": "user", "content": settings["prompt"]}]
    rows = [
        {"images": [row["image"]], "prompt": question, "completion": [{"role": "assistant", "content": row["caption"]}]}
        for row in map(json.loads, Path(settings["table"]).read_text().splitlines())
    ]
    dtype, has_gpu = torch.bfloat16 if settings["bf16"] else torch.float32, torch.cuda.is_available()
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(settings["model"], dtype=dtype),
        SFTConfig(
            str(output_directory),
            **settings["trainer"],
            bf16=settings["bf16"],
            use_cpu=not has_gpu,
            gradient_checkpointing=False,  # TRL's default recomputes activations, which is slower
            dataloader_num_workers=8 if has_gpu else 0,
            dataloader_persistent_workers=has_gpu,
            max_length=None,
            save_strategy="no",
            report_to="none",
        ),
        # With an explicit fingerprint, datasets does not pickle the table, which fails on Python 3.15.
        train_dataset=Dataset(pyarrow.Table.from_pylist(rows), fingerprint="benchmark"),
        processing_class=AutoProcessor.from_pretrained(settings["processor"]),
        peft_config=LoraConfig(**settings["lora"]),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    path, wall_start, cpu_start = Path(sys.argv[1]), time.perf_counter(), sum(os.times()[:4])
    train_adapter(json.loads(path.read_text()), path.parent)
    cost = [time.perf_counter() - wall_start, sum(os.times()[:4]) - cpu_start]
    path.with_name("cost.json").write_text(json.dumps(cost))
