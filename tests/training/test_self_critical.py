"""The CIDEr-D reward and the self-critical gradient."""

import numpy as np
import pytest
import torch

from captioner.config.composition import compose
from captioner.data.batching import EncodedSplit
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.metrics.cider import CiderD
from captioner.metrics.references import References
from captioner.metrics.scorer import CaptionScorer
from captioner.runtime.distributed import DistributedContext
from captioner.text.vocabulary import END, PAD, START, UNKNOWN, Vocabulary, remove_special_tokens
from captioner.training.objectives import Step
from captioner.training.objectives.self_critical import CiderReward, SelfCriticalObjective
from tests.runs import TINY, build_tiny_model, make_random_batch, read_metrics_rows, run_training


@pytest.fixture(scope="module")
def data():
    split = Split.from_corpus(read_corpus(compose("train", TINY).data), "train")
    vocabulary = Vocabulary.from_captions(split.words, min_count=25)
    data = EncodedSplit(split, vocabulary, None)
    assert (data.tokens == UNKNOWN).sum() > 50
    return data


def test_without_the_end_token_the_reward_is_the_metric(data):
    tokens = data.get_captions(range(len(data))).tokens[::5].roll(1, 0)
    tokens = tokens.masked_fill(tokens == UNKNOWN, 5)
    examples = data.split.examples
    captions = {e.id: " ".join(data.vocabulary.decode(row)) for e, row in zip(examples, tokens.tolist(), strict=True)}
    expected = CaptionScorer({e.id: e.captions for e in examples}).score(captions)["CIDEr"]
    assert expected > 0.05
    assert CiderReward(data, end_token=False)(tokens[:, None], range(len(data))).mean() == pytest.approx(
        expected, abs=1e-6
    )


def test_the_end_token_increases_the_penalty_for_a_truncated_caption(data):
    complete = max(data.get_captions([0]).tokens.tolist(), key=lambda row: -row.count(UNKNOWN) * 99 - row.count(PAD))
    truncated = [*complete[: complete.index(END) - 1], END, *[PAD] * (len(complete) - complete.index(END))]
    with_end, without_end = (
        CiderReward(data, end)(torch.tensor([[truncated, complete]]), [0])[0] for end in (True, False)
    )
    assert with_end[0] / with_end[1] < without_end[0] / without_end[1]


def test_precomputed_document_frequencies_equal_those_of_the_references(data):
    images = data.split.words_by_image
    all_references, single_reference_set = References(images), References(images[3:4])
    captions = [images[3][0][:-1], [*images[7][1], "unseen"], images[9][2]]
    expected = CiderD(all_references).statistics(all_references.compare(captions, [3] * 3))
    actual = CiderD(single_reference_set, CiderD(all_references).compute_document_frequencies()).statistics(
        single_reference_set.compare(captions, [0] * 3)
    )
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("baseline", ["mean", "greedy"])
def test_the_self_critical_gradient_is_that_of_the_expected_reward(baseline):
    model, (regions, captions) = build_tiny_model("generator=gru", word_count=2), make_random_batch(image_count=1)
    rewards = {(4,): 1.0, (5,): 0.0, (4, 4): 0.0, (4, 5): 3.0, (5, 4): 2.0, (5, 5): -1.0}  # every possible caption
    objective = SelfCriticalObjective(samples=1000, baseline=baseline, end_token=True, max_length=2)
    objective.reward = lambda tokens, images: torch.tensor(
        [[rewards[tuple(remove_special_tokens(row))] for row in image] for image in tokens.tolist()]
    )

    expected = 0
    for words, reward in rewards.items():
        state, probability = model.generator.start(regions), 1
        for position, (input_token, target) in enumerate(zip([START, *words][:2], [*words, END], strict=False)):
            logits, state = model.generator.step(torch.tensor([[input_token]]), state)
            allowed = [4, 5, END][: 2 + position]
            probability = probability * logits[0, 0, allowed].softmax(0)[allowed.index(target)]
        expected = expected + probability * reward

    weights = [model.generator.readout.bias, model.generator.recurrent_projection.bias]
    step = Step(regions, captions, [0], 0, 0, DistributedContext(torch.device("cpu")), {})
    loss = sum(objective(model, step) for _ in range(4)) / 4
    exact, estimated = (torch.cat(torch.autograd.grad(value, weights)) for value in (-expected, loss))
    assert (estimated - exact).norm() < 0.2 * exact.norm()


def test_self_critical_training_raises_the_reward(tmp_path, monkeypatch):
    # The gradient and the real reward are checked above. This reward is learned so fast that rounding cannot matter.
    monkeypatch.setattr(CiderReward, "__call__", lambda self, tokens, images: (tokens == 9).float().mean(-1))
    overrides = ["stage=self_critical", f"init_from={run_training(tmp_path / 'first')}", "optimizer.lr=0.02"]
    rows = read_metrics_rows(
        run_training(tmp_path / "second", *overrides, "trainer.max_epochs=10", "trainer.limit_val_batches=0")
    )
    rewards = [float(row["train/reward"]) for row in rows if row["train/reward"]]
    assert np.mean(rewards[-4:]) > 0.3 > 3 * rewards[0]
