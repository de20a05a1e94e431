import logging

import pytest

from captioner.data.reading import read_corpus


def find_excluded_ids(dataset, kind, text):
    remaining = dataset.read_corpus(kind, exclude=str(dataset.write_file("exclude.txt", text))).examples
    return [example.id for example in dataset.read_corpus(kind).examples if example not in remaining]


@pytest.mark.parametrize(
    "line",
    [
        "2",
        "000000000002",
        "000000000002.jpg",
        "/another/machine/000000000002.jpg",
        r"D:\coco\train2017\000000000002.jpg",
        "COCO_val2014_000000000002.jpg",
        "1000268202.jpg",
        "1000268202",
        "1000268202_693b08cb0e.jpg",
        "flickr:1000268202",
        "\ufeff 2 \r\n\r\n",
    ],
)
def test_an_image_is_matched_by_name_path_id_or_alias(dataset, line):
    dataset.write_coco()
    assert find_excluded_ids(dataset, "coco", line) == [2]


def test_flickr30k_names_exclude_from_flickr8k_and_are_counted(dataset, caplog):
    names = dataset.write_flickr8k()
    with caplog.at_level(logging.INFO):
        assert find_excluded_ids(dataset, "flickr8k", "1000268201.jpg\n1000268203.jpg\n36979.jpg") == [
            names[1],
            names[3],
        ]
    assert "Excluded 2 images" in caplog.text
    assert "1 of its 3 lines" in caplog.text


def test_an_id_does_not_also_match_a_flickr_alias(dataset):
    dataset.write_coco(train=(1, 2, 1000268201))
    assert find_excluded_ids(dataset, "coco", "1000268201") == [1000268201]


def test_the_directory_disambiguates_equal_file_names(dataset):
    dataset.write_coco(train=(1, 2), val=(3, 4), is_official=False)
    dataset.update_json("annotations/captions_val2017.json", lambda file: file["images"][0].update(file_name="1.jpg"))
    dataset.write_file("val2017/1.jpg")
    assert find_excluded_ids(dataset, "coco", "val2017/1.jpg") == [3]


@pytest.mark.parametrize(("text", "message"), [("", "empty"), ("x.jpg", "'x.jpg'"), ("1\n4\n5", "every image")])
def test_lists_that_match_no_image_or_every_image_are_rejected(dataset, text, message):
    dataset.write_coco(train=(1,), val=(4, 5))
    assert message in dataset.capture_error("coco", exclude=str(dataset.write_file("exclude.txt", text)))


def test_real_photos_of_flickr30k_entities(shared_data_directory, tmp_path):
    file = tmp_path / "entities.txt"
    file.write_text(
        "\n".join(path.name.split("_")[0] for path in (shared_data_directory / "entities/images").iterdir())
    )
    corpus = read_corpus({"kind": "flickr8k", "root": str(shared_data_directory / "flickr8k"), "exclude": str(file)})
    assert len(corpus.split("train")) == 6000 - 29
