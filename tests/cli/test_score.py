import json
import subprocess
import sys

import pytest

from captioner.cli.commands.score import main
from captioner.errors import UserError
from tests.metrics.oracle import compute_coco_scores


def make_records(*pairs):
    return [{"image_id": image, "caption": caption} for image, caption in pairs]


def make_annotations(*pairs):
    return {"annotations": make_records(*pairs)}


PREDICTIONS = make_records((2, "A cat sleeps."), (1, "A dog runs on\nthe sand"))
REFERENCES = make_annotations((1, "A dog runs on the grass."), (2, "The cat sleeps"), (1, "a dog"), (3, "A dog sleeps"))


@pytest.fixture
def write_files(tmp_path):
    def write_json_files(predictions=PREDICTIONS, references=REFERENCES, encoding="utf-8"):
        paths = tmp_path / "results.json", tmp_path / "captions.json"
        for path, content in zip(paths, (predictions, references), strict=True):
            path.write_text(json.dumps(content), encoding=encoding)
        return list(map(str, paths))

    return write_json_files


@pytest.mark.parametrize(
    ("make_id", "encoding"), [(int, "utf-8"), ("img-{}.jpg".format, "utf-8-sig"), (float, "utf-8")]
)
def test_scores_only_the_predicted_images(write_files, capsys, make_id, encoding):
    def convert_ids(content):
        return [record | {"image_id": make_id(record["image_id"])} for record in content]

    paths = write_files(convert_ids(PREDICTIONS), {"annotations": convert_ids(REFERENCES["annotations"])}, encoding)
    main([*paths, "--json"])
    out, err = capsys.readouterr()
    result = json.loads(out)
    expected, _ = compute_coco_scores(
        [["a dog runs on the grass", "a dog"], ["the cat sleeps"]], ["a dog runs on the sand", "a cat sleeps"]
    )
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert result["images"] == 2
    assert "cider-d" in result["signature"]
    assert paths[1] in result["split_source"]
    assert "too few for CIDEr" in err


def test_prints_a_table_without_importing_torch(write_files):
    code = "import sys; from captioner.cli.commands.score import main; main(sys.argv[1:])"
    code += "; assert 'torch' not in sys.modules"
    out = subprocess.run(
        [sys.executable, "-c", code, *write_files()], check=True, capture_output=True, text=True
    ).stdout
    assert ["Bleu_1", f"{7 / 9:.4f}"] in [line.split() for line in out.splitlines()]
    assert "captions.json" in out


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        (REFERENCES, PREDICTIONS, "Swap them"),
        (REFERENCES, REFERENCES, "not a COCO results file"),
        ({"1": "a dog"}, REFERENCES, "not a COCO results file"),
        (PREDICTIONS, PREDICTIONS, "not a COCO annotation file"),
        (PREDICTIONS, {"images": []}, "not a COCO annotation file"),
        (PREDICTIONS, {"annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}]}, "annotates objects"),
        ([], REFERENCES, "has no predictions"),
        (PREDICTIONS, make_annotations(), "has no annotations"),
        (make_records((1, "a"), (9, "b")), REFERENCES, r"(?s)no captions for these image ids.*\n  9$"),
        (make_records((1, "a"), (2, "a"), (1, "b")), REFERENCES, r"(?s)several captions.*\n  1$"),
        (make_records(("1", "a")), REFERENCES, "as integers"),
        (make_records(("000000000001", "a")), REFERENCES, "as integers"),
        (PREDICTIONS, make_annotations(("1", "a"), ("2", "b")), "as strings"),
        (make_records((1, "a"), (2, None)), REFERENCES, r"prediction 2 \(image 2\) has the caption null"),
        (make_records((1, ["a", "dog"])), REFERENCES, "not text"),
        (PREDICTIONS, make_annotations((1, float("nan"))), "annotation 1 .* not text"),
        (make_records((True, "a")), REFERENCES, "neither an integer nor a string"),
        (make_records(([1], "a")), REFERENCES, "neither an integer nor a string"),
        ([{"image": "a.jpg", "caption": "a"}], REFERENCES, 'has no "image_id"'),
        (["a dog"], REFERENCES, "not an object"),
    ],
)
def test_invalid_input_is_rejected(write_files, predictions, references, message):
    with pytest.raises(UserError, match=message):
        main(write_files(predictions, references))


def test_a_missing_file_is_named(write_files, tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*absent\.json"):
        main([str(tmp_path / "absent.json"), write_files()[1]])


def test_intervals_and_language_scores(write_files, capsys):
    main([*write_files(make_records((1, "a dog"), (2, "in a"))), "--json", "--intervals"])
    result = json.loads(capsys.readouterr().out)
    assert (result["distinct"], result["bad_endings"]) == (1, 0.5)
    assert result["intervals"]["ROUGE_L"] == [0, 1]


def test_meteor_is_checked_for_only_when_requested(write_files, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    main(write_files())
    with pytest.raises(UserError, match="Java is not installed"):
        main([*write_files(), "--meteor"])
