import random
import subprocess
import sys
import time

import pytest

from captioner.text.tokenizer import detokenize, tokenize
from tests.metrics.oracle import needs_java, read_coco_captions, read_flickr_captions, tokenize_with_java

SENTENCES = """\
Dr. O'Malley's dog (a St. Bernard) can't reach the 6-ft. shelf at 5 p.m., can he?
A sign reads “Don’t walk—wait!” near Joe’s café… in São Paulo.
Two kids' toys cost $12.50, £8, 99¢ or €9,99 [approx.] at Toys "R" Us, Inc.
The U.S. Air Force's F-16 flies at 1,500 m.p.h. over Washington, D.C.
A 12 oz., half-empty can & a PB&J sandwich w/ chips; yum!!!
'Tis the season: they're gonna eat 2 1/2 pies -- y'know, 'cause it's the '80s.
A man in a No. 23 jersey shouts 'go team' at 10:45am.A woman doesn't.
black/white photo of a 1950's-era rock 'n' roll band,circa 1957...
She said, "he's ‘really’ tall (6'4")" and left.
A naïve piñata, ½ a crème brûlée and a jalapeño's stem at 72°F.
John F. Kennedy Blvd. sign. It's 50% off @ Macy's #sale :)
THE MAN'S DOG ISN'T HERE, IT'S GONNA RAIN. I'LL GO.
Vitamin C. A bottle of it, e.g., this one {etc.}
Call (555) 010-2345, write to me@example.com or see http://example.com/a?b=c.
Salt &amp; pepper, &quot;fresh&quot; <b>today</b> <a href="x"> <unk>
I ❤️ pizza 🍕 and in\u00advisible\u200bbreaks
Собака бежит по полю. एक कुत्ता दौड़ रहा है।""".splitlines()  # noqa: RUF001
WORDS = (
    "a A the The man dog's dogs' isn't can't it\u2019s cannot gonna t-shirt and/or 3.5 5 100 1,000 2nd 10:30 1/2 $5 "
    "50% p.m. U.S. Mr. St. etc. No. café Éric O'Neil o'clock AT&T B I '90s 4-way oz. w/ & Wash. #1 'em ma'am"
)
TEMPLATES = "{}, {}. ({}) \"{}\" '{}' “{}” \u2018{}\u2019 {}... {}! {}? {}; {}: [{}] {}… ({}.) {}'s"


def generate_edge_cases(count):
    """Yield `count` seeded phrases of edge-case words in punctuation, and as many strings of edge-case characters."""
    rng = random.Random(0)
    words, templates = WORDS.split(), TEMPLATES.split() + ["{}"] * 12
    separators = [" "] * 30 + ["", "-", "/", "—", ",", ".", "--", "  ", "\n", "\t"]
    for _ in range(count):
        parts = (rng.choice(templates).format(rng.choice(words)) + rng.choice(separators) for _ in range(4))
        yield "".join(parts) + " end"
        yield "".join(rng.choices("aAsStnNdolyeB150   ..,''-/\u2019\"()&$:!é", k=8)) + " end"


def find_differences(texts):
    pairs = zip(texts, tokenize_with_java(texts), strict=True)
    return [(text, line) for text, line in pairs if " ".join(tokenize(text)) != line]


@needs_java
def test_equals_java_on_all_real_captions(shared_data_directory):
    texts = [
        text for _, text in read_coco_captions(shared_data_directory) + read_flickr_captions(shared_data_directory)
    ]
    assert len(texts) > 65_000
    assert find_differences(texts) == []


@needs_java
def test_equals_java_on_edge_cases():
    # In Java, a final "F." depends on the start of the next text, so a typical caption follows each sentence.
    sentences = [text for sentence in SENTENCES for text in (sentence, "A dog")]
    assert find_differences([*sentences, *generate_edge_cases(1500)]) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The man's dog (wet) isn't here.", "the man 's dog -lrb- wet -rrb- is n't here"),
        ("A t-shirt and/or 3.5 hats at 5 p.m.", "a t-shirt and/or 3.5 hats at 5 p.m."),
        ("He cannot “see”", "he can not see"),
        ("one\ntwo\r\nthree\u2028four\x85five\x00six", "one two three four five six"),
        (' ... " ! ', ""),
        ("", ""),
    ],
)
def test_tokenize_gives_the_expected_tokens(text, expected):
    assert tokenize(text) == expected.split()


@pytest.mark.parametrize("word", ["café", "ಒಂದು", "ม้", "كَلْب", "𠮷", "straße", "개가", "می\u200cدود"])
def test_letters_and_their_marks_are_preserved(word):
    assert tokenize(f'"{word}", {word}.') == [word, word]


def test_mutating_the_result_does_not_change_the_cache():
    tokenize("dog").append("cat")
    assert tokenize("dog") == ["dog"]


@pytest.mark.parametrize("unit", ["a,", "a.", "<a ", "1 ", "a-", "'", "a@", "www."])
def test_long_input_takes_linear_time(unit):
    def measure_seconds(repeat_count):
        start = time.process_time()
        tokenize(unit * repeat_count)
        return time.process_time() - start

    short_seconds = measure_seconds(1000)
    assert measure_seconds(8000) < 24 * short_seconds + 0.1


def test_importing_loads_neither_nltk_nor_torch():
    code = "import sys, captioner.text.tokenizer; assert not {'nltk', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "text",
    [
        "the man's dog (wet) isn't here",
        "he can not pay $5 or 10% [yet]",
        "they're gonna see 2 1/2 AT&T signs",
        "y'all can't wear no. 5",
        "",
    ],
)
def test_detokenize_is_readable(text):
    assert detokenize(tokenize(text)) == text


def test_any_order_of_tokens_survives_a_round_trip():
    rng = random.Random(1)
    vocabulary = sorted({*tokenize(WORDS), *tokenize("( ) [ ] 2 1/2 !! no dog., we've")})
    for _ in range(1000):
        tokens = rng.choices(vocabulary, k=rng.randint(1, 6))
        assert tokenize(detokenize(tokens)) == tokens


def test_real_captions_survive_a_round_trip(shared_data_directory):
    captions = [tokenize(text) for _, text in read_coco_captions(shared_data_directory)]
    edge_cases = [tokens for tokens in captions if not "".join(tokens).isalpha()]
    assert len(edge_cases) > 500
    assert [tokens for tokens in edge_cases if tokenize(detokenize(tokens)) != tokens] == []
