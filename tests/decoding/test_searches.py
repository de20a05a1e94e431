import itertools
from collections import Counter

import pytest
import torch

from captioner import Captioner, UserError
from captioner.data.reading import read_corpus
from captioner.decoding.beam import BeamSearch
from captioner.decoding.sampling import Sampling
from captioner.generators.ensemble import Ensemble
from captioner.metrics.cider import CiderD
from captioner.metrics.references import References
from captioner.text.vocabulary import END, remove_special_tokens, split_words
from tests.runs import build_tiny_model, make_random_batch

PROBABILITIES = [0.4, 0.3, 0.2, 0.1]


def build_unigram_generator():
    """Return a generator that gives four words `PROBABILITIES` at every step, and the end token almost 0."""
    generator = build_tiny_model(word_count=4).generator
    generator.output_projection.weight.data.zero_()
    generator.output_projection.bias.data = torch.tensor([0.3, 0.3, 1e-9, 0.3, *PROBABILITIES]).log()
    return generator


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"top_k": 3}, [4, 3, 2, 0]),
        ({"top_p": 0.6}, [4, 3, 0, 0]),
        ({"top_p": 0.3}, [1, 0, 0, 0]),
        ({"seed": None}, PROBABILITIES),
    ],
)
def test_samples_follow_the_distribution(settings, weights):
    generator, regions = build_unigram_generator(), make_random_batch(image_count=4).regions
    tokens = Sampling(1000, max_length=2, **settings)(generator, regions, keep=1000).tokens
    counts = Counter(tokens[..., :2].flatten().tolist())
    assert counts.keys() == {4 + index for index, weight in enumerate(weights) if weight}
    assert [counts[4 + n] / 8000 for n in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.02)


def test_an_images_samples_depend_on_the_seed_and_not_on_the_batch():
    generator, regions = build_unigram_generator(), make_random_batch().regions
    batched = Sampling(seed=3)(generator, regions).tokens
    assert torch.equal(Sampling(seed=3)(generator, regions.select([2])).tokens[0], batched[2])
    assert not torch.equal(batched[1], batched[2])
    assert not torch.equal(Sampling(seed=4)(generator, regions).tokens, batched)


@pytest.mark.parametrize("search", [BeamSearch, Sampling])
@pytest.mark.parametrize("n", [1, 2, 3])
def test_blocked_ngrams_never_repeat(search, n):
    decoded = search(3, block_ngrams=n, min_length=8, max_length=8)(
        build_unigram_generator(), make_random_batch().regions, keep=3
    )
    for row in decoded.tokens.flatten(0, 1).tolist():
        words = remove_special_tokens(row)
        ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        assert len(set(ngrams)) == len(ngrams) >= 4
        assert row[len(words)] == END


@pytest.mark.parametrize("search", [BeamSearch, Sampling])
def test_a_caption_cannot_end_before_min_length(search):
    generator = build_unigram_generator()
    generator.output_projection.bias.data[END] = 30
    tokens = search(2, min_length=5)(generator, make_random_batch().regions).tokens
    assert [len(remove_special_tokens(row)) for row in tokens[:, 0].tolist()] == [5] * 4


def test_an_ensemble_averages_probabilities():
    members, batch = (
        [build_tiny_model(f"generator={name}").generator for name in ("lstm", "updown")],
        make_random_batch(),
    )
    expected = sum(member(*batch).softmax(-1) for member in members) / 2
    torch.testing.assert_close(Ensemble(members)(*batch).exp(), expected)


@pytest.fixture(scope="module")
def loaded_run(run):
    captioner = Captioner.load(run, "cpu")
    corpus = read_corpus(captioner.checkpoint.settings.data)
    return captioner, corpus, [example.path for example in corpus.split("val")[:4]]


def test_consensus_is_the_mean_cider_with_the_training_captions_frequencies(loaded_run):
    captioner, corpus, images = loaded_run
    vocabulary = captioner.checkpoint.vocabulary
    training_cider = CiderD(
        References([[split_words(text) for text in example.captions] for example in corpus.split("train")])
    )
    for candidates in captioner.n_best(images, 5, {"kind": "consensus", "samples": 0}, beam_size=5):
        captions = [split_words(candidate.caption) for candidate in candidates]
        assert all(word in vocabulary for caption in captions for word in caption)
        references = References([captions])
        expected = CiderD(references, training_cider.compute_document_frequencies()).statistics(
            references.compare(captions, [0] * 5)
        )[:, 0]
        assert [candidate.score for candidate in candidates] == pytest.approx(sorted(expected)[::-1], abs=1e-4)


def test_reranking_by_alignment_adds_each_captions_own_score(loaded_run):
    captioner, _, images = loaded_run
    aligner, vocabulary = captioner.model.aligner, captioner.checkpoint.vocabulary
    search_scores = {candidate.caption: candidate.score for candidate in captioner.n_best(images, 4, beam_size=4)[2]}
    reranked = captioner.n_best(images, 4, {"kind": "alignment", "weight": 2}, beam_size=4)[2]
    image = aligner.encode_images(next(captioner.extractor.extract_batches(images[2:3])))
    for caption, _, score in reranked:
        sentence = aligner.encode_sentences(torch.tensor([vocabulary.encode(split_words(caption))]))
        alignment_score = aligner(image, sentence).item()
        assert score == pytest.approx(search_scores[caption] + 2 * alignment_score, abs=1e-3)
    assert all(first.score >= second.score for first, second in itertools.pairwise(reranked))


def test_invalid_options_are_rejected(loaded_run):
    captioner, _, images = loaded_run
    for count, settings, message in [(9, {}, "1 to 3"), (1, {"beams": 2}, "beams"), (1, {"max_length": "9"}, "whole")]:
        with pytest.raises(UserError, match=message):
            captioner.n_best(images, count, **settings)


def test_samples_do_not_depend_on_their_grouping(monkeypatch):
    generator, regions = build_tiny_model("generator=updown").generator, make_random_batch().regions
    ungrouped = Sampling(5)(generator, regions, keep=5)
    monkeypatch.setattr("captioner.decoding.sampling._MAX_STATE_COPIES", 0)
    torch.testing.assert_close(Sampling(5)(generator, regions, keep=5), ungrouped)


@pytest.mark.parametrize(
    ("search", "options", "message"),
    [
        (BeamSearch, {"min_length": 9, "max_length": 8}, r"decode.min_length must be from 1 to .*\(8\); got 9"),
        (BeamSearch, {"length_penalty": -1}, "decode.length_penalty must be 0 or more; got -1"),
        (BeamSearch, {"block_ngrams": -2}, "decode.block_ngrams must be 0 or more; got -2"),
        (Sampling, {"top_p": 1.5}, "got .*top_p=1.5"),
    ],
)
def test_an_out_of_range_option_is_reported_with_its_value(search, options, message):
    with pytest.raises(UserError, match=message):
        search(**options)
