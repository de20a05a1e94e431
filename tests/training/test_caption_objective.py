"""Scheduled sampling, and the generator's gradients under each objective."""

import pytest
import torch

from captioner import Captioner
from captioner.runtime.distributed import DistributedContext
from captioner.text.vocabulary import UNKNOWN
from captioner.training.objectives import Step
from captioner.training.objectives.caption import CaptionObjective
from tests.runs import build_tiny_model, list_options, load_checkpoint_dict, make_random_batch, run_training


def test_scheduled_sampling_replaces_more_input_tokens_as_the_run_progresses():
    model, (regions, captions), input_captions = build_tiny_model(), make_random_batch(image_count=200), []
    model.generator.register_forward_pre_hook(lambda module, inputs: input_captions.append(inputs[1]))
    for completed_fraction in (0.0, 0.5, 1.0):
        CaptionObjective(0, 0.8)(model, Step(regions, captions, [], completed_fraction, 0, DistributedContext(), {}))
        assert torch.equal(input_captions[-1].mask, captions.mask)
        changed = (input_captions[-1].tokens != captions.tokens)[captions.tokens > UNKNOWN].float().mean()
        assert changed == pytest.approx(0.8 * completed_fraction * 7 / 8, abs=0.04)


@pytest.mark.parametrize("name", list_options("generator"))
def test_every_generator_gets_gradients_from_each_objective_in_mixed_precision(tmp_path, name):
    overrides = [f"generator={name}", "trainer.precision=bf16-mixed", "optimizer=sgd", "trainer.max_steps=1"]
    for objective in ("caption.scheduled_sampling=0.5", "self_critical.weight=1 objectives.caption.weight=0"):
        objective_overrides = ["objectives.ranking.weight=0", *f"objectives.{objective}".split()]
        run_directory = run_training(tmp_path / objective.partition(".")[0], *overrides, *objective_overrides)
        states = load_checkpoint_dict(run_directory / "last.ckpt")["training"]["optimizers"][0]["state"]
        generator = Captioner.load(run_directory).model.generator
        ignores_boxes = name in ("multimodal_rnn", "lstm", "gru", "mlbl_b", "mlbl_f")
        # The weight and the bias of an unused box projection have no optimizer state.
        assert len(states) == sum(p.requires_grad for p in generator.parameters()) - 2 * ignores_boxes
