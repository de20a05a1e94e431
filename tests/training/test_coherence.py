"""The temporal coherence penalty on recurrent hidden states."""

import copy
from types import SimpleNamespace

import pytest
import torch

from captioner.errors import UserError
from captioner.generators.base import previous_tokens
from captioner.runtime.distributed import DistributedContext
from captioner.structures import Captions
from captioner.text.vocabulary import END
from captioner.training.objectives import Step
from captioner.training.objectives.coherence import CoherenceObjective
from tests.runs import (
    assert_same_run,
    build_tiny_model,
    make_random_batch,
    read_metrics_rows,
    run_failing_command,
    run_training,
)
from tests.training.interruption import TRAINING_STEP, train_with_interruptions

HIDDEN_STATE_KEYS = {
    "multimodal_rnn": ["hidden"],
    "gru": ["hidden"],
    "lstm": ["hidden"],
    "updown": ["attention_hidden", "language_hidden"],
}


def build_model_with_penalty(*overrides):
    """Return a model, and a function from a batch to the penalty on the model's recorded forward passes."""
    model, objective = build_tiny_model(*overrides), CoherenceObjective()
    objective.prepare(model, None)

    def compute_penalty(batch, distributed=None):
        return objective(model, Step(*batch, [], 0.0, 0.0, distributed or DistributedContext(torch.device("cpu")), {}))

    return model, compute_penalty


@pytest.mark.parametrize("name", HIDDEN_STATE_KEYS)
def test_the_penalty_is_the_mean_squared_difference_of_the_decoding_states(name):
    (model, compute_penalty), (regions, captions) = build_model_with_penalty(f"generator={name}"), make_random_batch()
    state, states = model.generator.start(regions.select(captions.owner)), []
    for tokens in previous_tokens(captions.tokens).T:
        state = model.generator.step(tokens[:, None], state)[1]
        states.append(torch.cat([state.per_beam[key] for key in HIDDEN_STATE_KEYS[name]], -1))
    expected = torch.cat(states, 1).diff(dim=1)[captions.mask[:, 1:]].square().mean()
    model.generator(regions, captions)
    actual = compute_penalty((regions, captions))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.embeddings[0].weight) for loss in (actual, expected)))


def test_only_the_training_passes_of_the_current_step_count():
    (model, compute_penalty) = build_model_with_penalty("generator=gru")
    batch = make_random_batch()
    other = make_random_batch(seed=1)
    model.generator(*batch)
    expected = compute_penalty(batch)
    model.generator(*other).sum().backward()  # runs after the objective
    with torch.no_grad():
        model.generator(*other)
    copy.deepcopy(model).generator(*other)
    model.generator(*batch)
    assert compute_penalty(batch) == expected
    with pytest.raises(UserError, match="none of them trains a recurrent component"):
        compute_penalty(batch)


def test_the_penalties_of_the_components_are_summed():
    (model, compute_penalty) = build_model_with_penalty("generator=gru")
    batch = make_random_batch()
    separate_penalties = []
    passes = [lambda: model.generator(*batch), lambda: model.aligner.encode_sentences(batch.captions.tokens)]
    for run_pass in passes:
        run_pass()
        separate_penalties.append(compute_penalty(batch))
    for run_pass in passes:
        run_pass()
    assert min(separate_penalties) > 0
    torch.testing.assert_close(compute_penalty(batch), sum(separate_penalties))


def test_the_penalty_does_not_depend_on_how_the_batch_is_sharded():
    (model, compute_penalty) = build_model_with_penalty("generator=lstm")
    (regions, captions) = make_random_batch()
    shards = []
    distributed = SimpleNamespace(all_gather_rows=lambda rows: shards.append(rows) or torch.cat(shards))
    for rows in (slice(0, 1), slice(1, None)):
        model.generator(regions, Captions(*(tensor[rows] for tensor in captions)))
        sharded_penalty = compute_penalty((regions, captions), distributed)
    model.generator(regions, captions)
    torch.testing.assert_close(sharded_penalty, compute_penalty((regions, captions)))


def test_captions_without_words_have_zero_penalty():
    model, compute_penalty = build_model_with_penalty("generator=gru")
    batch = make_random_batch().regions, Captions(torch.tensor([[END]]), torch.tensor([0]))
    model.generator(*batch)
    assert compute_penalty(batch) == 0


def test_a_model_with_no_recurrent_component_is_rejected(tmp_path):
    overrides = ["experiment=tiny", "generator=mlbl_b", "alignment=none", "objectives.coherence.weight=1"]
    assert "needs a recurrent component" in run_failing_command("train", *overrides, f"run_dir={tmp_path}")


def test_the_penalty_smooths_the_states_and_resumes_exactly(tmp_path):
    base = ["generator=gru", "averaging.decay=0.9", "objectives.caption.scheduled_sampling=0.5", "optimizer.lr=0.02"]
    strong = [*base, "objectives.coherence.weight=100"]
    assert train_with_interruptions(tmp_path / "run", strong, TRAINING_STEP, every=5) == 1
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", *strong))
    runs = tmp_path / "run", run_training(tmp_path / "weak", *base, "objectives.coherence.weight=1e-9")
    strong_loss, weak_loss = (float(read_metrics_rows(run)[-2]["train/coherence_loss"]) for run in runs)
    assert strong_loss < weak_loss / 4
