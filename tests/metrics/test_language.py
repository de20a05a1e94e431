import hashlib
import io

import pytest
import torch

from captioner.metrics.language import TrainingText, compute_language_scores, has_bad_ending

# 40 words, of which "corgi", "naps" and "café" occur once and "sleeps" twice.
CAPTIONS = ["a dog runs"] * 10 + ["a corgi naps", "a dog sleeps", "a café dog sleeps"]
TRAINING_TEXT = TrainingText.from_captions([caption.split() for caption in CAPTIONS])


def test_rare_words_make_up_at_most_a_tenth_of_the_text_at_any_size():
    assert TRAINING_TEXT.rare_words == {"corgi", "naps", "café"}
    assert (
        TrainingText.from_captions([caption.split() for caption in CAPTIONS * 50]).rare_words
        == TRAINING_TEXT.rare_words
    )


def test_scores_equal_hand_counted_fractions():
    predictions = ["A dog runs.", "a dog  runs", "a corgi, a corgi with a", "a dog naps"]
    references = [["A corgi naps."], ["a zebra runs"], ["a Corgi", "a corgi naps"], ["a café"]]
    expected = {"distinct": 3 / 4, "bad_endings": 1 / 4}
    assert compute_language_scores(predictions, references, None) == expected
    assert compute_language_scores(predictions, references, TRAINING_TEXT) == expected | {
        "novel": 2 / 4,
        "rare_word_recall": 1 / 5,
    }


def test_recall_is_omitted_without_rare_reference_words():
    assert "rare_word_recall" not in compute_language_scores(["a corgi"], [["a dog"]], TRAINING_TEXT)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", True), ("a dog and", True), ("a dog is", True), ("a dog of", True), ("it jumps up", False)],
)
def test_bad_endings_are_detected(text, expected):
    assert has_bad_ending(text.split()) is expected


@pytest.mark.parametrize(
    "training_text", [TRAINING_TEXT, TrainingText.from_captions([]), TrainingText.from_captions([["2\xa01/2"]])]
)
def test_training_text_round_trips_through_torch_save(training_text):
    file = io.BytesIO()
    torch.save(training_text.serialized, file)
    file.seek(0)
    assert TrainingText.from_serialized(torch.load(file, weights_only=True)) == training_text


def test_stored_hashes_do_not_depend_on_the_process():
    assert TrainingText.from_captions([["a", "dog"]]).hashes == {hashlib.blake2b(b"a dog", digest_size=8).hexdigest()}


def test_merging_is_an_idempotent_union():
    merged = TRAINING_TEXT | TrainingText.from_captions([["one", "cat"]])
    assert [merged.contains_caption(text.split()) for text in ("one cat", "a dog runs", "a cat")] == [True, True, False]
    assert merged.counts["cat"] == 1
    assert merged | TRAINING_TEXT == merged
