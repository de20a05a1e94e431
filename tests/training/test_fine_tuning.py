"""Fine-tuning of a pretrained backbone or language model."""

import pytest
import torch

from captioner import Captioner
from captioner.data.reading import read_corpus
from tests.runs import TINY, load_checkpoint_dict, read_metrics_rows, run_evaluation, run_failing_command, run_training


def test_a_fine_tuned_backbone_is_used_in_validation_evaluation_and_inference(tmp_path):
    overrides = ["finetune.stages=1", "finetune.lr_factor=10", "trainer.precision=32-true"]
    captioner = Captioner.load(run_training(tmp_path / "run", *overrides), "cpu")
    frozen_extractor = Captioner.load(run_training(tmp_path / "frozen"), "cpu").extractor
    images = [e.path for e in read_corpus(captioner.checkpoint.settings.data).split("val")]
    tuned_features, frozen_features = (
        next(extractor.extract_batches(images)).features for extractor in (captioner.extractor, frozen_extractor)
    )
    assert not torch.allclose(tuned_features, frozen_features, atol=0.01)
    assert all(name.startswith("layer4.") for name in captioner.model.backbone.get_named_weights())
    metrics, predictions = run_evaluation(tmp_path / "run", tmp_path / "out", "split=val", "trainer.accelerator=cpu")
    (row,) = (
        row for row in read_metrics_rows(tmp_path / "run") if row["val/CIDEr"] and int(row["step"]) == metrics["step"]
    )
    assert metrics["perplexity"] == pytest.approx(float(row["val/perplexity"]), 1e-3)
    assert captioner.caption(images) == [prediction["caption"] for prediction in predictions]
    assert "backbone.layer4" in run_failing_command(
        "train", *TINY, f"run_dir={tmp_path / 'next'}", f"init_from={tmp_path / 'run'}", "finetune.stages=0"
    )


def test_a_tuned_language_model_starts_pretrained_and_is_stored_in_the_checkpoint(tmp_path):
    from safetensors.torch import load_file

    overrides = ["generator=pretrained_lm", "generator.frozen=false"]
    content = load_checkpoint_dict(run_training(tmp_path, *overrides) / "best.ckpt")
    original = load_file(f"{content['config']['generator']['name']}/model.safetensors")["transformer.wpe.weight"]
    change = (content["state_dict"]["generator.language_model.transformer.wpe.weight"] - original).abs().max()
    assert 0 < change < 0.02
    content["config"]["generator"]["name"] = "no/such-model"
    content["vocabulary"]["architecture"]["attn_implementation"] = "no/such-kernel"
    torch.save(content, tmp_path / "moved.ckpt")
    assert run_evaluation(tmp_path / "moved.ckpt", tmp_path / "out")[0]["images"] == 10
