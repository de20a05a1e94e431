"""Runs on a user's own data learn capitals and punctuation, and everything that counts words ignores them."""

from types import SimpleNamespace

import pytest
import torch

from captioner import Captioner, UserError
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.cli import main
from captioner.config.composition import compose
from captioner.data.batching import EncodedSplit, pad_token_ids
from captioner.data.corpus import Example
from captioner.data.image_split import Split
from captioner.decoding.base import Decoded
from captioner.decoding.reranking import ConsensusReranker
from captioner.inference.uncertainty import compute_caption_uncertainty
from captioner.metrics.cider import CiderD
from captioner.metrics.references import References
from captioner.metrics.scorer import CaptionScorer
from captioner.model.assembly import build_model
from captioner.report.gallery import _find_first_positions
from captioner.text.vocabulary import split_words
from captioner.training.initialization.vocabulary import build_vocabulary, survey_vocabulary
from captioner.training.objectives.self_critical import CiderReward
from tests.runs import (
    TINY,
    WIDTHS,
    add_tiny_pretrained_overrides,
    list_options,
    make_random_batch,
    run_evaluation,
    run_training,
    write_table,
)
from tests.text.test_cased import build_subword_vocabulary, build_word_vocabulary

CAPTION = "A man's t-shirt, (red), in Paris. It is LONG!"
REFERENCES = [("A dog runs, in Paris.", "The DOG runs!"), ("A cat sleeps.", "a cat, asleep"), ("Two men (wet) swim.",)]
CANDIDATES = ['"a dog" runs in Paris', "A CAT, sleeps!", "Two men swim."]
OWN_DATA = ["data=table", "data.file=captions.csv"]
VOCABULARY_BUILDERS = [
    build_word_vocabulary,
    build_subword_vocabulary,
    lambda captions: build_subword_vocabulary(captions, cased=False),
]


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cased")
    data = write_table(directory, dict.fromkeys(("train", "val", "test"), CAPTION))
    describer = ["generator@describer=gru", "describer.hidden=16", "generator=gru", "averaging.decay=0.5"]
    schedule = ["trainer.max_epochs=80", "trainer.check_val_every_n_epoch=80", "optimizer.lr=0.03"]
    return run_training(directory / "run", *data, *describer, *schedule), data, directory / "test0.png"


def test_a_run_and_its_export_write_captions_as_they_were_written(trained_run, tmp_path):
    run, _, image = trained_run
    metrics, predictions = run_evaluation(run, tmp_path / "out")
    assert {prediction["caption"] for prediction in predictions} == {CAPTION}
    assert metrics["Bleu_4"] == pytest.approx(1)
    main(["export", str(run), str(tmp_path / "export")])
    assert Captioner.load(tmp_path / "export", "cpu").caption([image], rerank="consensus") == [CAPTION]
    exported, original = (Checkpoint.load(path) for path in (tmp_path / "export", run))
    assert len(exported.frequencies.keys) == len(set(split_words(CAPTION))) < len(original.frequencies.keys)


def test_phrases_and_nearest_words_have_no_format_tokens(trained_run):
    run, _, image = trained_run
    captioner = Captioner.load(run, "cpu")
    phrases = captioner.align(image, CAPTION)
    assert " ".join(phrase.phrase for phrase in phrases) == CAPTION
    assert {match.item for match in captioner.nearest_words("Paris", 99)} == set(split_words(CAPTION)) - {"paris"}
    for region in captioner.caption_regions(image):
        assert region.phrase
        assert not set(region.phrase) & set(",.!")


def test_self_critical_training_inherits_the_casing(trained_run, tmp_path):
    run, data, image = trained_run
    run_training(tmp_path / "run", *data, "stage=self_critical", f"init_from={run}", "trainer.max_epochs=1")
    assert Captioner.load(tmp_path / "run", "cpu").caption([image]) == [CAPTION]
    config = compose("train", [*TINY, *data, "vocabulary.cased=false"])
    with pytest.raises(UserError, match=r"vocabulary\.cased=false"):
        build_vocabulary(config, [CAPTION], Checkpoint.load(run))


@pytest.mark.parametrize("generator", ["generator=gru", "generator=pretrained_lm"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], False),
        (["vocabulary.cased=true"], True),
        (["data=flickr8k", "data.root=flickr8k"], False),
        (OWN_DATA, True),
        ([*OWN_DATA, "vocabulary.cased=false"], False),
        (["data.kind=readers.Custom"], True),
    ],
)
def test_casing_is_the_default_on_own_data_alone(generator, overrides, expected):
    config = compose("train", [*TINY, *add_tiny_pretrained_overrides([generator, *overrides])])
    assert build_vocabulary(config, [CAPTION], None).cased is expected


def test_check_reports_the_same_words_and_coverage_with_and_without_casing():
    captions = {"train": [CAPTION, *CANDIDATES], "val": ["A DOG; a yak?"]}
    cased, lowercase = (
        survey_vocabulary(compose("train", [*TINY, f"vocabulary.cased={value}"]), captions) for value in (True, False)
    )
    assert cased == lowercase
    assert cased[0]["coverage"] == {"train": 1, "val": 0.75}


@pytest.mark.parametrize("build", VOCABULARY_BUILDERS)
def test_the_reward_and_the_consensus_are_the_scorers_cider(build):
    vocabulary = build([*CANDIDATES, *(caption for image in REFERENCES for caption in image)])
    split = Split([Example(index, None, image, "train") for index, image in enumerate(REFERENCES)], ["a", "b", "c"])
    tokens = pad_token_ids(map(vocabulary.encode_text, CANDIDATES))
    expected = CaptionScorer(dict(enumerate(REFERENCES))).per_image(dict(enumerate(CANDIDATES)))["CIDEr"]
    rewards = CiderReward(EncodedSplit(split, vocabulary, None), end_token=False)(tokens[:, None], range(3))
    assert min(expected) > 1
    assert rewards[:, 0].tolist() == pytest.approx(expected, abs=1e-5)

    frequencies = CiderD(References(split.words_by_image)).compute_document_frequencies()
    texts = ["A dog runs.", 'a "DOG", runs!', "A cat sleeps."]
    decoded = Decoded(pad_token_ids(map(vocabulary.encode_text, texts))[None], torch.zeros(1, 3), torch.zeros(1, 3))
    utility = ConsensusReranker(samples=0)(
        SimpleNamespace(vocabulary=vocabulary, frequencies=frequencies), None, decoded
    )
    references = References([[split_words(text) for text in texts]])
    comparison = references.compare(references.images[0], [0, 0, 0])
    assert utility[0].tolist() == pytest.approx(CiderD(references, frequencies).statistics(comparison)[:, 0])


@pytest.mark.parametrize("encoder", list_options("encoder"))
def test_the_aligner_and_the_bags_ignore_capitals_and_punctuation(encoder):
    captions = [CAPTION, *CANDIDATES, "!"]
    vocabulary, words = build_word_vocabulary(captions), [split_words(caption) for caption in captions]
    overrides = [f"encoder={encoder}", "boltzmann=dbm", "boltzmann.hidden=8", "boltzmann.joint=8"]
    model = build_model(compose("train", [*TINY, *add_tiny_pretrained_overrides(overrides)]), vocabulary, WIDTHS).eval()
    cased, plain = pad_token_ids(map(vocabulary.encode_text, captions)), pad_token_ids(map(vocabulary.encode, words))
    actual, expected = (model.aligner.encode_sentences(tokens, words).word_vectors for tokens in (cased, plain))
    assert actual.equal(expected)
    bags = model.boltzmann_machine.bags
    assert bags(cased).equal(bags(plain))
    assert set(bags.words) <= {word for caption in words for word in caption}


def test_uncertainty_and_attention_are_read_at_each_words_token():
    caption = '"A DOG\'s," run .'
    vocabulary = build_word_vocabulary([caption, "A dog", "A dog"])
    generator = build_model(compose("train", TINY), vocabulary, WIDTHS).eval().generator
    ids, positions = vocabulary.encode_text(caption), [1, 2, 4, 6]
    assert [ids[position] for position in positions] == vocabulary.encode(split_words(caption))[:-1]
    regions, captions = make_random_batch(image_count=1)
    logits = generator(regions, captions._replace(tokens=torch.tensor([ids]), owner=torch.tensor([0])))
    (result,) = compute_caption_uncertainty(generator, vocabulary, regions, [caption])
    expected = torch.distributions.Categorical(logits=logits).entropy()[positions]
    assert [word["data"] for word in result["words"]] == pytest.approx(expected.tolist(), abs=1e-5)
    assert _find_first_positions(caption, vocabulary.assign_words(caption)) == [1, 2, 6, 8]
