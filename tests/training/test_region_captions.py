"""The objective that trains the describer on aligned phrases."""

from types import SimpleNamespace

import pytest
import torch

from captioner.runtime.distributed import DistributedContext
from captioner.text.vocabulary import END, PAD, Vocabulary
from captioner.training.objectives import Step
from captioner.training.objectives.region_captions import RegionCaptionObjective, find_spans
from tests.runs import build_tiny_model, load_checkpoint_dict, make_random_batch, run_failing_command, run_training


def test_segments_are_trimmed_to_their_content_words():
    words = ["a", "man", "in", "a", "red", "shirt", "is", "on", "the", "grass"]
    path = torch.tensor([[1, 1, 1, 1, 2, 2, 3, 3, 1, 1], [1, 1, *[-1] * 8]])
    is_function_word = torch.tensor([word in ("a", "in", "is", "on", "the") for word in words]).expand(2, -1)
    is_article = torch.tensor([word in ("a", "the") for word in words]).expand(2, -1)
    spans = find_spans(path, ~is_function_word & (path > 0), is_article)
    actual = [(n, " ".join(words[start:end]), region) for n, start, end, region in zip(*spans, strict=True)]
    assert actual == [(0, "a man", 1), (0, "a red shirt", 2), (0, "the grass", 1), (1, "a man", 1)]
    assert spans.gather_tokens(torch.arange(10, 30).view(2, 10))[1, :5].tolist() == [13, 14, 15, END, PAD]


def test_a_phrase_at_the_start_takes_no_article_from_the_end():
    spans = find_spans(torch.tensor([[1, 2]]), torch.tensor([[True, False]]), torch.tensor([[False, True]]))
    assert spans.start.tolist() == [0]


@pytest.mark.parametrize("candidates", [1, 2, 9])
def test_the_aligner_learns_from_the_describer_only_with_several_candidates(candidates):
    model = build_tiny_model("generator@describer=gru", "encoder=gru", "model.context=false").train()
    regions, captions = make_random_batch(image_count=8, region_count=4)
    regions.mask[0, 2:] = False
    objective = RegionCaptionObjective(beta=0.1, tau=0.1, candidates=candidates, label_smoothing=0)
    objective.prepare(model, SimpleNamespace(vocabulary=Vocabulary(["a"]), get_words=lambda images: []))
    objective(model, Step(regions, captions, [], 0, 0, DistributedContext(torch.device("cpu")), {})).backward()
    assert model.describer.recurrent_projection.weight.grad.abs().sum() > 0
    gradient = model.aligner.encoder.output_projection.weight.grad
    assert gradient is None if candidates == 1 else gradient.abs().sum() > 0


def test_the_second_stage_does_not_change_the_first_stages_weights(tmp_path):
    first = run_training(tmp_path / "first")
    second = run_training(tmp_path / "second", "stage=region_captions", f"init_from={first}", "describer.hidden=16")
    before, after = (load_checkpoint_dict(run / "best.ckpt")["state_dict"] for run in (first, second))
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    assert any(name.startswith("describer.") for name in after)


def test_a_describer_needs_boxes(tmp_path):
    overrides = ["experiment=tiny", "regions=whole", "~regions.size", "generator@describer=gru", f"run_dir={tmp_path}"]
    assert "regions with boxes" in run_failing_command("train", *overrides)
