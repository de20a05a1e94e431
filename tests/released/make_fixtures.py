"""Write `artifacts.tar.xz` and `expected.json` with the released code, commit 8973b96.

    git worktree add /tmp/released 8973b96
    PYTHONPATH=/tmp/released python -P tests/released/make_fixtures.py

The fixtures pin what that commit wrote, so never write them with a later one. Every run is trained twice: to the end
in `finished/`, and until a SIGTERM in `unfinished/`. Each of the two is the working directory of its commands.
"""

import json
import os
import shutil
import signal
import socket
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import torch

ROOT = Path("/tmp/fixtures")
OUTPUT_DIRECTORY = Path(__file__).resolve().parent
INTERRUPTED_STEP = 7  # of 12, in the middle of an epoch
COMMON = (
    "experiment=tiny trainer.accelerator=cpu trainer.precision=32-true trainer.enable_progress_bar=false "
    "data.train=12 data.val=4 data.test=4 data.size=48 loader.batch_size=4 trainer.max_epochs=4 "
    "trainer.check_val_every_n_epoch=2 model.width=8 model.word_width=8"
)
ADAMW = "optimizer.lr=0.03"
SAMPLER = "alignment=none generator.hidden=8 snapshots.every_n_epochs=1"
MACHINE = (
    "boltzmann.hidden=8 boltzmann.joint=8 boltzmann.components=4 objectives.boltzmann.pretraining=[0.7,0.7,0.7] "
    "alignment=none regions=whole"
)
BOTH = "generator.hidden=8 encoder.hidden=8"
# The runs without run_dir are in their default directories.
RUNS = {
    "default": f"{BOTH} {ADAMW}",
    "lstm": f"generator=lstm encoder=lstm projection=autoencoder projection.steps=5 averaging.decay=0.8 {BOTH} {ADAMW}",
    "describer": f"run_dir=describer generator=gru encoder=gru generator@describer=gru describer.hidden=8 {BOTH} "
    f"model.share=false optimizer=rmsprop optimizer@aligner_optimizer=sgd alignment=soft_mrf {ADAMW}",
    "transformer": f"run_dir=transformer generator=transformer generator.layers=1 generator.heads=2 {BOTH} {ADAMW} "
    "encoder=convolution ranking_loss=contrastive alignment=defrag rerank=consensus rerank.samples=4",
    "pretrained_encoder": f"run_dir=pretrained_encoder generator=updown generator.attention=8 {BOTH} {ADAMW} "
    "encoder=pretrained encoder.name=../models/tower ranking_loss=hardest alignment=max",
    "pretrained_lm": "run_dir=pretrained_lm generator=pretrained_lm ~generator.hidden generator.name=../models/lm "
    f"generator.prefix=2 alignment=none {ADAMW}",
    "residual": "run_dir=residual projection=residual generator=none encoder.hidden=8 optimizer=sgd regions=whole "
    "backbone=kmeans backbone.size=21 backbone.filters=2 backbone.grid=2",
    "kmeans": "run_dir=kmeans generator=mlbl_b regions=whole alignment=none generator.hidden=8 backbone=kmeans "
    "backbone.size=20 backbone.filters=4 backbone.grid=5 projection=convnet projection.grid=5 "
    f"projection.filters=2 {ADAMW}",
    "sgld": f"run_dir=sgld optimizer=sgld generator=lbl {SAMPLER}",
    "psgld": f"optimizer=psgld generator=mlbl_f {SAMPLER}",
    "sghmc": f"run_dir=sghmc optimizer=sghmc generator=gru {SAMPLER}",
    "sgfs": f"run_dir=sgfs optimizer=sgfs generator=lstm {SAMPLER}",
    "snapshots": f"run_dir=snapshots snapshots=thinned schedule=cyclical {SAMPLER} {ADAMW}",
    "dbm": f"run_dir=dbm boltzmann=dbm boltzmann.chains=4 generator=none {MACHINE}",
    "dbn": f"run_dir=dbn boltzmann=dbn generator=none {MACHINE}",
    "joint": f"run_dir=joint init_from={ROOT}/finished/dbm boltzmann=dbm boltzmann.chains=4 projection=joint "
    f"objectives.boltzmann.weight=0 generator=lstm generator.hidden=8 {MACHINE} {ADAMW}",
    "self_critical": f"stage=self_critical init_from={ROOT}/finished/transformer generator=transformer {BOTH} "
    "generator.layers=1 generator.heads=2 alignment=none objectives.self_critical.samples=2",
}
EXPORTS = ["lstm", "psgld"]


def write_pretrained_models():
    """Write a tiny random text tower and language model, in place of downloaded ones."""
    from transformers import GPT2Config, GPT2LMHeadModel, SiglipConfig, SiglipModel

    from tests.runs import language_model, scene_words, text_tower

    (ROOT / "models").mkdir()
    shutil.move(text_tower(), ROOT / "models/tower")
    shutil.move(language_model(scene_words()), ROOT / "models/lm")
    # The tokenizers are kept, and the networks are replaced by narrower ones.
    tower_config = SiglipConfig.from_pretrained(ROOT / "models/tower")
    for section in (tower_config.text_config, tower_config.vision_config):
        section.hidden_size = section.intermediate_size = 8
    tower_config.text_config.projection_size, tower_config.vision_config.patch_size = 8, 2
    SiglipModel(tower_config).save_pretrained(ROOT / "models/tower")
    GPT2LMHeadModel(GPT2Config.from_pretrained(ROOT / "models/lm", n_embd=8)).save_pretrained(ROOT / "models/lm")


def train_run(overrides, interrupted):
    """Train in the working directory, and return the relative path of the new run directory."""
    from captioner.cli import main
    from captioner.training.session import Session

    def count_step(session):
        original_method(session)
        if interrupted and session.progress.step == INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGTERM)

    original_method, existing = Session.stepped, set(Path().rglob("last.ckpt"))
    with patch.object(Session, "stepped", count_step), suppress(*[SystemExit] * interrupted):
        main(["train", *overrides])
    (checkpoint_path,) = set(Path().rglob("last.ckpt")) - existing
    return checkpoint_path.parent


def evaluate_run(run_directory, *overrides):
    """Evaluate into the default directory, and return the captions and the scores."""
    from captioner.cli import main

    main(["evaluate", str(run_directory), "trainer.accelerator=cpu", *overrides])
    (metrics_path,) = run_directory.rglob("metrics.json")
    predictions = json.loads(metrics_path.with_name("predictions.json").read_text())
    return {
        "captions": {prediction["image_id"]: prediction["caption"] for prediction in predictions},
        "scores": {key: value for key, value in json.loads(metrics_path.read_text()).items() if type(value) is float},
    }


def remove_machine_details():
    """Delete the host name, the package lists and the caches that are keyed by path or inode."""
    for path in list(ROOT.rglob("events.out.tfevents.*")):
        path.rename(path.with_name(path.name.replace(socket.gethostname(), "host")))
    for path in ROOT.rglob("environment.json"):
        record = json.loads(path.read_text())
        for environment in record["environments"]:
            environment["packages"] = {"torch": environment["packages"]["torch"]}
        path.write_text(json.dumps(record))
    for path in (ROOT / "cache").iterdir():
        if path.name not in ("features", "scenes"):
            shutil.rmtree(path)


def remove_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write_fixtures():
    from captioner.cli import main

    write_pretrained_models()
    expected = {}
    for name, options in RUNS.items():
        overrides = list({item.partition("=")[0]: item for item in f"{COMMON} {options}".split()}.values())
        with chdir(ROOT / "finished"):
            run_directory = train_run(overrides, interrupted=False)
            expected[name] = {"overrides": overrides, "directory": str(run_directory), **evaluate_run(run_directory)}
            if name in EXPORTS:
                main(["export", str(run_directory), f"../exports/{name}"])
        with chdir(ROOT / "unfinished"):
            assert train_run(overrides, interrupted=True) == run_directory
    remove_machine_details()
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    with tarfile.open(OUTPUT_DIRECTORY / "artifacts.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(ROOT.iterdir()):
            archive.add(path, path.name, filter=remove_owner)


if __name__ == "__main__":
    os.environ["CAPTIONER_CACHE"] = str(ROOT / "cache")
    for directory in ("finished", "unfinished"):
        (ROOT / directory).mkdir(parents=True)
    torch.set_num_threads(1)
    with patch("captioner.hardware.fast_dtype", lambda device: torch.float32):  # before other modules import it
        write_fixtures()
