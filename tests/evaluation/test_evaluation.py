"""The evaluator's scores, against direct computations and controls."""

import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from captioner import Captioner
from captioner.data.batching import EncodedSplit
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.evaluation.evaluator import Evaluator
from captioner.inference.matching import PerplexityMatcher, build_matcher
from captioner.runtime.distributed import DistributedContext
from captioner.structures import Captions
from captioner.text.vocabulary import PAD
from captioner.vision.extraction import extract_to_store
from tests.runs import build_tiny_model, make_random_batch


def build_evaluator(run, transform_split=lambda split: split):
    captioner, distributed = Captioner.load(run, "cpu"), DistributedContext(torch.device("cpu"))
    checkpoint = captioner.checkpoint
    split = transform_split(Split.from_corpus(read_corpus(checkpoint.settings.data), "test"))
    data = EncodedSplit(split, checkpoint.vocabulary, extract_to_store(captioner.extractor, split.files, distributed))
    return Evaluator(captioner.model, checkpoint.build_decoder(captioner.model), data, distributed)


def compute_scores(evaluator):
    return evaluator.compute_scores(evaluator.generate_captions())


def remove_duplicate_captions(split):
    """Return `split` with only the first occurrence of each caption, since images that share one would tie."""
    seen_captions, examples = set(), []
    for example in split.examples:
        captions = [caption for caption in dict.fromkeys(example.captions) if caption not in seen_captions]
        seen_captions.update(captions)
        examples.append(replace(example, captions=captions))
    return replace(split, examples=examples)


def test_importing_the_api_does_not_import_torch():
    program = "import sys, captioner.evaluation.api; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_five_fold_protocol_is_the_mean_of_five_separate_rankings(run, monkeypatch):
    fold_size = 12
    monkeypatch.setattr("captioner.evaluation.evaluator.IMAGE_CHUNK_SIZE", 7)
    monkeypatch.setattr("captioner.evaluation.retrieval.FOLD_SIZE", fold_size)

    def score_fold(index):
        fold = slice(index * fold_size, (index + 1) * fold_size)

        def select_fold(split):
            return Split(remove_duplicate_captions(split).examples[fold], split.digests[fold])

        return compute_scores(build_evaluator(run, select_fold))

    actual = compute_scores(build_evaluator(run, remove_duplicate_captions))
    fold_scores = [score_fold(index) for index in range(5)]
    assert "1K_recall_sum" not in fold_scores[0]
    for name in ("i2t_R@1", "t2i_R@1", "t2i_R@5", "i2t_median_rank"):
        assert actual[f"1K_{name}"] == pytest.approx(np.mean([scores[name] for scores in fold_scores]))


def test_ranking_by_perplexity_is_relative_to_the_mean_image(monkeypatch):
    monkeypatch.setattr("captioner.inference.matching._MAX_TOKENS_PER_PASS", 20)
    model, (regions, captions) = build_tiny_model("generator=updown"), make_random_batch()
    model.mean_features = regions.features[0, :2].float()
    matcher = build_matcher(model, "perplexity")
    assert isinstance(matcher, PerplexityMatcher)
    scores = matcher(matcher.encode_images(regions), matcher.encode_sentences(captions.tokens, []))

    def compute_perplexity(image, tokens):
        logits = model.generator(image, Captions(tokens[None], torch.zeros(1, dtype=torch.long)))
        return torch.nn.functional.cross_entropy(logits, tokens[tokens != PAD]).exp()

    for caption_index, image_index in [(0, 0), (1, 3), (len(scores) - 1, 2)]:
        tokens = captions.tokens[caption_index]
        ratio = compute_perplexity(matcher.mean_image, tokens) / compute_perplexity(
            regions.select([image_index]), tokens
        )
        assert scores[caption_index, image_index].item() == pytest.approx(ratio.log().item(), abs=1e-5)


def test_chunked_ranks_equal_ranks_from_the_full_matrix(run, monkeypatch):
    monkeypatch.setattr("captioner.evaluation.evaluator.IMAGE_CHUNK_SIZE", 7)
    evaluator = build_evaluator(run, remove_duplicate_captions)
    assert len(evaluator.chunks) > 1
    aligner, (regions, captions) = evaluator.model.aligner, evaluator.data.read_batch(range(len(evaluator.data)))
    matrix = aligner(aligner.encode_images(regions), aligner.encode_sentences(captions.tokens)).detach().numpy()
    owner = captions.owner.numpy()
    expected_ranks = {
        "i2t": [1 + list(owner[np.argsort(-column)]).index(image) for image, column in enumerate(matrix.T)],
        "t2i": [1 + list(np.argsort(-row)).index(image) for image, row in zip(owner, matrix, strict=True)],
    }
    scores = compute_scores(evaluator)
    for direction, ranks in expected_ranks.items():
        assert scores[f"{direction}_median_rank"] == np.median(ranks)
        for k in (1, 5, 10):
            assert scores[f"{direction}_R@{k}"] == np.mean(np.array(ranks) <= k)


@pytest.mark.parametrize("scale", [0.0, math.nan])
def test_tied_or_nan_scores_rank_last(run, scale):
    evaluator = build_evaluator(run)
    evaluator.model.aligner.scale = scale
    assert compute_scores(evaluator)["recall_sum"] == 0


def test_perplexity_is_per_token_and_includes_the_end_token(run):
    evaluator = build_evaluator(run)
    output_projection, vocabulary = evaluator.model.generator.output_projection, evaluator.data.vocabulary
    output_projection.weight.data.zero_()
    output_projection.bias.data = torch.linspace(0, 3, len(vocabulary))
    tokens = [token for words in evaluator.data.split.words for token in vocabulary.encode(words)]
    expected = (-output_projection.bias.log_softmax(0)[tokens].mean()).exp().item()
    assert compute_scores(evaluator)["perplexity"] == pytest.approx(expected, rel=1e-5)


def test_mismatched_images_lower_the_scores(run):
    def score_rotation(offset):
        def rotate_examples(split):
            return replace(split, examples=[*split.examples[offset:], *split.examples[:offset]])

        return compute_scores(build_evaluator(run, rotate_examples))

    matched = compute_scores(build_evaluator(run))
    mismatched = [score_rotation(offset) for offset in (1, 7, 19, 31)]
    # Scenes share their sentence templates, so a wrong image keeps over half of the CIDEr: the ratio is 1.4 to 2.
    assert matched["CIDEr"] > 1.2 * np.mean([scores["CIDEr"] for scores in mismatched])
    assert matched["t2i_R@5"] > 3 * np.mean([scores["t2i_R@5"] for scores in mismatched])
