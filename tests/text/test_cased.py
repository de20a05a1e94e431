"""Vocabularies that preserve capitals and punctuation."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from captioner.text.cased import CasedVocabulary
from captioner.text.vocabulary import END, PAD, UNKNOWN, SubwordVocabulary, Vocabulary, split_words
from captioner.text.word_spans import find_word_spans, normalize_text
from tests.metrics.oracle import read_coco_captions, read_flickr_captions

CAPTIONS = [
    "A man's t-shirt, (red), in Paris. It is 3.5 m long!",
    "\"Stop,\" she said; he didn\u2019t \u2014 he cannot\u2026 'Why?'",
    "An iPhone, an IPhone and an IPHONE cost £5, €6 or 2 1/2 ½ dollars at AT&amp;T &lt;3",
    "« L\u2019été à Saint-Étienne », n'est-ce pas ?",
    "Ein großer Hund läuft über die Straße. „GROSSE STRASSE“",
    "一只狗在草地上跑\uff0c旁边有 2 个 iPhone。",
    "كلب يركض في الحديقة، والقط نائم؟",
    "İstanbul'da bir ΟΔΟΣ, soft\u00adhyphen",
    "a dog 🐕🐕 runs .",
    "...",
    "",
]


def build_word_vocabulary(captions, min_count=1, source=None):
    inherited_words = source.words if source else ()
    words = Vocabulary.from_captions(map(split_words, captions), min_count, inherited_words=inherited_words).words
    return CasedVocabulary.from_texts(captions, words, source)


def build_subword_vocabulary(captions, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        show_progress=False, vocab_size=330, special_tokens=["<|end|>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator([f" {caption}" for caption in captions], trainer)
    return SubwordVocabulary(tokenizer.to_str(), {"eos_token_id": 0}, **{"cased": True} | options)


def assert_round_trips(captions):
    vocabulary = build_word_vocabulary(captions)
    for caption in captions:
        ids = vocabulary.encode_text(caption)
        assert vocabulary.decode_text(ids) == normalize_text(caption)
        assert vocabulary.remove_format_tokens(ids) == vocabulary.encode(split_words(caption))


@pytest.mark.parametrize("build_vocabulary", [build_word_vocabulary, build_subword_vocabulary])
def test_text_round_trips_through_a_stored_vocabulary(build_vocabulary):
    original = build_vocabulary(CAPTIONS)
    restored = Vocabulary.from_serialized(json.loads(json.dumps(original.to_serialized())))
    assert [restored.decode_text(original.encode_text(caption)) for caption in CAPTIONS] == CAPTIONS
    assert restored.has_same_tokens(original)


@pytest.mark.parametrize("seed", range(5))
def test_random_text_round_trips(seed):
    generator = random.Random(seed)
    pieces = [*" ".join(CAPTIONS).split(), *"".join(CAPTIONS), *"     \t\u00a0[]{}`&#@/", "e\u0301", "&quot;"]
    assert_round_trips(["".join(generator.choices(pieces, k=generator.randint(1, 12))) for _ in range(300)])


@pytest.mark.parametrize("read_captions", [read_coco_captions, read_flickr_captions])
def test_real_captions_round_trip(shared_data_directory, read_captions):
    captions = [text for _, text in read_captions(shared_data_directory)]
    assert len(captions) > 25_000
    assert_round_trips(captions)


def test_words_are_located_despite_their_normalization():
    text = "İki (DOG\u2019s) ½ £ AT&amp;T ΟΔΟΣ"
    spellings = [text[start:end] for start, end in find_word_spans(text, split_words(text))]
    assert spellings == ["İki", "(", "DOG", "\u2019s", ")", "½", "£", "AT&amp;T", "ΟΔΟΣ"]


def test_capitals_do_not_split_the_vocabulary_or_lengthen_captions():
    captions = ["A dog runs in Paris.", "Dogs see a dog. The dog sees the dogs.", "Paris sleeps."]
    vocabulary = build_word_vocabulary(captions)
    assert vocabulary.tokens == [*Vocabulary.from_captions(map(split_words, captions), 1).words, "separator . "]
    assert vocabulary.decode_text(vocabulary.encode(["dog", "in", "paris"])) == "Dog in Paris"
    assert vocabulary.decode_phrase(vocabulary.encode_text("A dog in Paris.")) == "a dog in Paris"


@pytest.mark.parametrize("caption", ["a dog runs", "A Dog Runs", "A DOG RUNS", "一只狗在跑。", "The man's dog (wet)"])
def test_a_consistent_style_needs_no_format_token(caption):
    vocabulary = build_word_vocabulary([caption])
    assert not vocabulary.format_ids
    assert vocabulary.decode_text(vocabulary.encode_text(caption)) == caption


def test_unseen_words_spellings_and_punctuation_are_omitted():
    vocabulary = build_word_vocabulary(["A dog runs."])
    ids = vocabulary.encode_text("A DOG; Rex 🐕 runs!")
    assert ids == vocabulary.encode(["a", "dog", "rex", "runs"])
    assert ids[2] == UNKNOWN


def test_a_word_outside_the_vocabulary_is_not_stored():
    vocabulary = build_word_vocabulary(["A dog runs."] * 30 + ["A dog sees McSecret."], min_count=2)
    assert "secret" not in json.dumps(vocabulary.to_serialized()).lower()


@pytest.mark.parametrize(
    "source", [Vocabulary(["dog", "a", "-lrb-"]), build_word_vocabulary(["A dog, an iPod (red)."])]
)
def test_an_extended_vocabulary_keeps_the_ids_of_its_source(source):
    captions = ["the DOG; IPod!", "the DOG and a Cat"]
    vocabulary = build_word_vocabulary(captions, source=source)
    assert vocabulary.tokens[: len(source.tokens)] == source.tokens
    assert [vocabulary.decode_text(vocabulary.encode_text(caption)) for caption in captions] == captions
    assert vocabulary.decode_text(vocabulary.encode(["-lrb-"])) == "("
    if source.cased:
        assert vocabulary.decode_text(source.encode_text("A dog, an iPod (red).")) == "A dog, an iPod (red)."


@pytest.mark.parametrize("build_vocabulary", [build_word_vocabulary, build_subword_vocabulary])
def test_tokens_are_assigned_to_their_words(build_vocabulary):
    vocabulary, caption = build_vocabulary(CAPTIONS), '"Stop," a man in PARIS said!'
    pairs = list(zip(vocabulary.encode_text(caption)[:-1], vocabulary.assign_words(caption), strict=True))
    words = [vocabulary.decode([token for token, word in pairs if word == index]) for index in range(6)]
    assert words == [[word] for word in split_words(caption)]
    assert vocabulary.decode([token for token, word in pairs if word == -1]) == []


def test_subwords_that_differ_in_case_are_one_word():
    vocabulary = build_subword_vocabulary(["A dog, a Dog."] * 5)
    word_ids = vocabulary.list_word_ids()
    first, second, comma, third, fourth, period = (word_ids[i] for i in vocabulary.encode_text("A dog, a Dog.")[:-1])
    assert first == third != second == fourth
    assert comma == period == word_ids[END] == PAD


def test_a_released_subword_vocabulary_is_lowercase_and_scores_ids():
    content = build_subword_vocabulary(CAPTIONS).to_serialized()
    vocabulary = Vocabulary.from_serialized({key: content[key] for key in ("tokenizer", "architecture")})
    ids = vocabulary.encode_text("A man's dog, in Paris.")
    assert vocabulary.decode_text(ids) == "a man's dog in paris"
    assert vocabulary.with_casing(False).get_scored_tokens(ids) == ids[:-1]
