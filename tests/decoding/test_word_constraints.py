"""`min_length` and `block_ngrams` count words, whatever their capitals and punctuation."""

import pytest
import torch

from captioner.decoding.decoder import CaptionDecoder
from captioner.decoding.word_constraints import WordConstraints
from captioner.text.vocabulary import END, split_words
from tests.generators.test_pretrained_lm import ConstantGenerator
from tests.runs import make_random_batch
from tests.text.test_cased import build_subword_vocabulary, build_word_vocabulary
from tests.training.synchronization import count_synchronizations

CAPTIONS = ["A dog, a DOG. A dog runs;"] * 5
SEARCHES = [{"kind": "beam", "beam_size": 4}, {"kind": "sample", "samples": 4}]


def generate_texts(vocabulary, end_logit, **decode):
    """Return the captions of a generator that prefers punctuation, and emits only the tokens of `CAPTIONS`."""
    logits, word_ids = torch.full((len(vocabulary),), -1e4), vocabulary.list_word_ids()
    for index in vocabulary.encode_text(CAPTIONS[0]):
        logits[index] = 0.0 if word_ids[index] else 1.0
    logits[END] = end_logit
    decoder = CaptionDecoder(decode, {"kind": "none"}, ConstantGenerator(logits), None, vocabulary, None)
    images = decoder.generate_candidates(make_random_batch().regions, 4)
    return [candidate.caption for candidates in images for candidate in candidates]


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("min_length", "max_length"), [(1, 1), (1, 6), (3, 3), (3, 8)])
def test_punctuation_does_not_count_towards_min_length(search, min_length, max_length):
    texts = generate_texts(build_word_vocabulary(CAPTIONS), 3, **search, min_length=min_length, max_length=max_length)
    assert min(len(split_words(text)) for text in texts) == min_length


@pytest.mark.parametrize("build_vocabulary", [build_word_vocabulary, build_subword_vocabulary])
@pytest.mark.parametrize("ngram_size", [1, 2, 3])
def test_punctuation_and_capitals_do_not_hide_a_repeated_ngram(build_vocabulary, ngram_size):
    def count_repeats(block_ngrams):
        texts = generate_texts(build_vocabulary(CAPTIONS), -9, **SEARCHES[1], max_length=30, block_ngrams=block_ngrams)
        assert any(text.count(",") > 1 for text in texts)
        sentences = map(split_words, texts)
        ngrams = [list(zip(*(words[start:] for start in range(ngram_size)), strict=False)) for words in sentences]
        return sum(len(sentence) - len(set(sentence)) for sentence in ngrams)

    assert count_repeats(0) > count_repeats(ngram_size) == 0


@pytest.mark.parametrize("search", SEARCHES)
def test_a_caption_ends_early_if_blocking_exhausts_the_words(search):
    texts = generate_texts(build_word_vocabulary(CAPTIONS), 3, **search, min_length=5, max_length=6, block_ngrams=1)
    assert {tuple(sorted(split_words(text))) for text in texts} == {("a", "dog", "runs")}


def test_the_constraints_read_no_value_from_the_device():
    vocabulary = build_word_vocabulary(CAPTIONS)
    constraints = WordConstraints(tuple(vocabulary.list_word_ids()))
    history = torch.tensor(vocabulary.encode_text(CAPTIONS[0])[:-1], device="meta").expand(2, 3, -1)
    scores = torch.zeros(2, 3, len(vocabulary), device="meta")
    constraints.mask_tokens(scores, history, 15, 20, 2)  # copies the word ids to the device, once
    assert count_synchronizations(constraints.mask_tokens, scores, history, 15, 20, 2) == 0
