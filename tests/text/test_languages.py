# ruff: noqa: RUF001
import random
import unicodedata

import pytest

from captioner.errors import UserError
from captioner.metrics.scorer import CaptionScorer
from captioner.text.tokenizer import detokenize, tokenize
from captioner.text.vocabulary import Vocabulary, split_words

CAPTIONS = [
    "一只狗在跑，旁边有3个人穿着t恤。",
    "二〇二〇年、犬がボールを追いかけている。",
    "สุนัขวิ่งบนหญ้า",
    "ឆ្កែកំពុងរត់",
    "ခွေးပြေးနေသည်",
    "a sign says 中文 on it",
    "개가 잔디 위를 달린다",
    "سگ می\u200cدود، در چمن",
    "एक कुत्ता दौड़ रहा है।",
    "ένας σκύλος τρέχει",
    "một con chó đang chạy",
    "l'élève près d'un château",
    "¿dónde está el niño",
]


@pytest.mark.parametrize("caption", CAPTIONS)
def test_a_caption_round_trips_through_ids_from_decomposed_accents(caption):
    words = split_words(unicodedata.normalize("NFD", caption))
    vocabulary = Vocabulary.from_captions([split_words(caption)], 1)
    assert detokenize(vocabulary.decode(vocabulary.encode(words))) == caption
    assert [word for piece in caption.split() for word in split_words(piece)] == words
    assert len(words) >= 3


def test_scripts_without_spaces_are_split_into_letters_with_their_marks():
    assert tokenize("一只 狗") == tokenize("一只狗") == ["一", "只", "狗"]
    assert tokenize("วิ่ง") == ["วิ่", "ง"]


def test_the_turkish_dotted_capital_i_lowercases_to_a_plain_i():
    assert tokenize("İki") == ["iki"]


def test_any_mix_of_scripts_survives_a_round_trip():
    rng = random.Random(0)
    words = sorted({word for caption in CAPTIONS for word in tokenize(caption)})
    for _ in range(200):
        tokens = rng.choices(words, k=rng.randint(1, 6))
        assert tokenize(detokenize(tokens)) == tokens


def test_a_chinese_caption_is_scored_by_character():
    scores = CaptionScorer({1: ["一只黑狗在草地上跑"]}).score({1: "一只白狗在草地上跑"})
    assert scores["Bleu_1"] == pytest.approx(8 / 9)


def test_the_automatic_min_count_is_the_highest_that_leaves_few_words_unknown():
    common, twice = [["a", "dog"]] * 50, [["x", "y", "z"]] * 2
    assert Vocabulary.from_captions([*common, ["rare"] * 4], None).words == ["a", "dog"]
    assert Vocabulary.from_captions([*common, *twice, ["rare"]], None).words == ["a", "dog", "x", "y", "z"]
    assert Vocabulary.from_captions([["one", "caption"]], None).words == ["caption", "one"]


def test_a_vocabulary_that_misses_most_words_is_rejected():
    with pytest.raises(UserError, match=r"67% of the words.*Lower vocabulary\.min_count"):
        Vocabulary.from_captions([["a", f"x{n}", f"y{n}"] for n in range(5)], 5)
    with pytest.raises(UserError, match="no words"):
        Vocabulary.from_captions([[]], None)
