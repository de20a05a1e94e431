from pathlib import Path

import pytest

from captioner.data.batching import EncodedSplit, pad_token_ids
from captioner.data.corpus import Example
from captioner.data.image_split import Split
from captioner.text.vocabulary import PAD, Vocabulary

CAPTIONS = [("a dog", "a dog runs fast"), ("cat",), ("a yak", "a gnu", "yak")]


@pytest.fixture
def encoded_split():
    examples = [Example(index, Path(f"{index}.jpg"), captions, "train") for index, captions in enumerate(CAPTIONS)]
    vocabulary = Vocabulary(["a", "dog", "runs", "fast", "cat"])
    return EncodedSplit(Split(examples, ["digest0", "digest1", "digest2"]), vocabulary, store=None)


def test_token_ids_are_padded_on_the_right():
    assert pad_token_ids([[5], [6, 7]]).tolist() == [[5, PAD], [6, 7]]


@pytest.mark.parametrize("image_indices", [[0], [2, 0], [1, 1, 2]])
def test_captions_follow_the_order_of_the_image_indices(encoded_split, image_indices):
    expected_words = [caption.split() for index in image_indices for caption in CAPTIONS[index]]
    expected_owner = [row for row, index in enumerate(image_indices) for _ in CAPTIONS[index]]
    captions = encoded_split.get_captions(image_indices)
    assert encoded_split.get_words(image_indices) == expected_words
    assert captions.tokens.equal(pad_token_ids(map(encoded_split.vocabulary.encode, expected_words)))
    assert captions.owner.tolist() == expected_owner


def test_references_keep_unknown_words_distinct(encoded_split):
    a_yak, a_gnu, yak = encoded_split.encode_references()[2]
    assert a_yak[1] == yak[0] != a_gnu[1]
