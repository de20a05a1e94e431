import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from captioner import Captioner, UserError
from captioner.cli import main
from captioner.config.composition import compose
from captioner.data.reading import read_corpus
from captioner.grounding.boxes import compute_overlaps
from captioner.vision.extractor import Extractor
from tests.runs import CONVERGING_OVERRIDES, TINY, run_failing_command, run_training


@pytest.fixture(scope="module")
def describer_run(run, tmp_path_factory):
    overrides = ["stage=region_captions", f"init_from={run}", "describer.hidden=32", "trainer.max_epochs=2"]
    return run_training(tmp_path_factory.mktemp("describer"), *CONVERGING_OVERRIDES, *overrides)


@pytest.fixture(scope="module")
def examples(run):
    return read_corpus(Captioner.load(run).checkpoint.settings.data).split("test")


def run_json_command(capsys, *argv):
    capsys.readouterr()
    main([str(argument) for argument in argv])
    return json.loads(capsys.readouterr().out)


def test_phrases_cover_the_whitespace_tokens_and_boxes_are_upright_pixels(run, examples, tmp_path, capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(examples[0].path).resize((200, 100)).save(tmp_path / "rotated.jpg", exif=exif)
    sentence = "\" A  red circle , and a zebra's\tblue square ."
    command = ["align", run, tmp_path / "rotated.jpg", sentence, "--json"]
    phrases = run_json_command(capsys, *command, "--beta", "0", "--out", tmp_path / "out.png")
    assert list(phrases[0]) == ["start", "end", "phrase", "box", "score"]
    assert [index for phrase in phrases for index in range(phrase["start"], phrase["end"])] == list(range(11))
    assert all(phrase["phrase"].split() == sentence.split()[phrase["start"] : phrase["end"]] for phrase in phrases)
    assert all(sentence.split()[phrase["start"]] not in ",." for phrase in phrases)
    assert all({*phrase["box"][::2]} <= {0, 50, 100} and {*phrase["box"][1::2]} <= {0, 100, 200} for phrase in phrases)
    assert len(run_json_command(capsys, *command, "--beta", "1000")) == 1

    picture = np.asarray(Image.open(tmp_path / "out.png"))
    has_first_color = (picture == (0xFF, 0x5C, 0x5C)).all(-1)
    assert has_first_color[1120:].any()  # the legend under the image
    distinct_boxes = {tuple(phrase["box"]) for phrase in phrases}
    assert has_first_color[:1120].any() or len(distinct_boxes) > 1  # a later box may hide the first


def test_phrase_scores_add_up_to_the_search_score(run, examples):
    captioner, example = Captioner.load(run), examples[0]
    beta = captioner.aligner.scorer.beta
    phrases = captioner.align(example.path, example.captions[0], beta)
    (match,) = captioner.search_sentences(example.path, example.captions[:1])
    assert sum(phrase.score for phrase in phrases) - beta * (len(phrases) - 1) == pytest.approx(match.score, abs=1e-4)


@pytest.mark.parametrize("by", ["alignment", "perplexity"])
def test_search_agrees_in_both_directions_and_reuses_the_store(run, examples, tmp_path, capsys, monkeypatch, by):
    (tmp_path / "photos").mkdir()
    for example in examples[:12]:
        shutil.copy(example.path, tmp_path / "photos")
    query = examples[0].captions[0]
    matches = run_json_command(capsys, "search", run, tmp_path / "photos", query, "--json", "--top", "3", "--by", by)
    assert [match["score"] for match in matches] == sorted((match["score"] for match in matches), reverse=True)
    monkeypatch.delattr(Extractor, "extract_batches")
    assert run_json_command(capsys, "search", run, tmp_path / "photos", query, "--json", "--by", by)[:3] == matches
    (tmp_path / "lines.txt").write_text(f"\ufeffa cross\r\n\r\n{query}\r\n", encoding="utf-8", newline="")
    sentence_matches = run_json_command(
        capsys, "search", run, tmp_path / "lines.txt", matches[0]["image"], "--json", "--by", by
    )
    scores = {match["sentence"]: match["score"] for match in sentence_matches}
    assert scores.keys() == {"a cross", query}
    assert scores[query] == pytest.approx(matches[0]["score"], abs=1e-4)


def test_region_captions_have_no_duplicate_boxes(describer_run, examples, capsys, tmp_path):
    command = ["caption", describer_run, examples[0].path, "--regions", "--json"]
    phrases = run_json_command(capsys, *command, "--out", tmp_path / "a.jpg")
    assert list(phrases[0]) == ["phrase", "box", "score"]
    boxes = torch.tensor([phrase["box"] for phrase in phrases])
    assert compute_overlaps(boxes, boxes)[0].triu(1).max() <= 0.5
    assert Captioner.load(describer_run).caption_boxes(examples[0].path, boxes.tolist()) == [
        phrase["phrase"] for phrase in phrases
    ]
    assert len(run_json_command(capsys, *command, "--boxes", "1")) == 1


def test_ground_exceeds_its_controls_and_scores_only_unseen_scenes(describer_run, tmp_path):
    main(["ground", str(describer_run), "scenes", "--split", "val", "--out", str(tmp_path / "scores.json")])
    scores = json.loads((tmp_path / "scores.json").read_text())
    # The controls ignore the phrase, so only a model that grounds its words can exceed their confidence intervals.
    for control in ("pointing_centre", "pointing_top_detection", "pointing_other_sentence"):
        assert scores["pointing"] > scores["intervals"][control][1], control
    assert {"region_CIDEr", "region_CIDEr_constant", "region_CIDEr_whole_model_on_crop"} <= scores["intervals"].keys()
    assert "was not trained on" in run_failing_command("ground", describer_run, "scenes", "--split", "train")


def test_bad_images_are_skipped_only_on_request(run, examples, tmp_path, capsys):
    (tmp_path / "bad.png").write_text("no image")
    valid_image = shutil.copy(examples[0].path, tmp_path)
    for command in (["caption", run, tmp_path, "--json"], ["search", run, tmp_path, "red", "circle", "--json"]):
        assert "--skip-bad" in run_failing_command(*command)
        assert [record["image"] for record in run_json_command(capsys, *command, "--skip-bad")] == [valid_image]


def test_nearest_words_ranks_by_cosine_similarity(run, capsys):
    captioner = Captioner.load(run)
    vectors, words = captioner.model.generator.get_word_vectors().data, captioner.checkpoint.vocabulary
    vectors[words.encode(["cross"])[0]] = 3 * vectors[words.encode(["red"])[0]]
    assert captioner.nearest_words("Red", 1) == [("cross", pytest.approx(1))]
    assert len(run_json_command(capsys, "words", run, "red", "--json", "--top", "4")) == 4


def test_invalid_input_is_rejected(run, examples):
    image = examples[0].path
    assert "knows no word" in run_failing_command("align", run, image, " . ")
    assert "knows no word" in run_failing_command("align", run, image, "zebra", "xylophone")
    assert "comes first" in run_failing_command("caption", image, run)
    assert "limit is 256" in run_failing_command("align", run, image, "a " * 300)
    assert "0 or more" in run_failing_command("align", run, image, "a", "--beta", "-1")
    assert "replace the input image" in run_failing_command("align", run, image, "a", "--out", image)
    assert "knows no word" in run_failing_command("search", run, image.parent, "zebra")
    assert "cannot rank by 'machine'" in run_failing_command("search", run, image.parent, "red", "--by", "machine")
    assert "end_to_end" in run_failing_command("caption", run, image, "--regions")
    assert "vocabulary" in run_failing_command("words", run, "zebra")
    with pytest.raises(UserError, match="list of one or more"):
        Captioner.load(run).search_sentences(image, "one string")


def test_regions_file_option_replaces_the_boxes_file(tmp_path, capsys):
    examples = read_corpus(compose("train", TINY).data).examples
    (tmp_path / "old.json").write_text(json.dumps({example.path.name: [[0, 0, 50, 60]] for example in examples}))
    run = run_training(tmp_path / "run", "regions=file", f"regions.file={tmp_path / 'old.json'}")
    photo = shutil.copy(examples[0].path, tmp_path / "new.png")
    (tmp_path / "new.json").write_text(json.dumps({"new.png": [[10, 20, 30, 40]]}))
    command = ["align", run, photo, *examples[0].captions[0].split(), "--json", "--beta", "0"]
    assert "no entry" in run_failing_command(*command)
    boxes = {
        tuple(phrase["box"]) for phrase in run_json_command(capsys, *command, "--regions-file", tmp_path / "new.json")
    }
    assert boxes <= {(0, 0, 128, 128), (10, 20, 30, 40)}
    moved = (tmp_path / "old.json").rename(tmp_path / "moved.json")
    main(["evaluate", str(run), "--regions-file", str(moved)])
    run_training(run, "regions=file", f"regions.file={moved}")
    assert "already finished" in capsys.readouterr().err
