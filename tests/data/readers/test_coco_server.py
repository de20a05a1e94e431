import pytest

from captioner.data.readers.coco_server import format_server_file_name


def write_test_set(dataset, image_set="test2014", directory="test2014"):
    images = [{"id": image, "file_name": f"{image}.jpg"} for image in (9, 8)]
    dataset.write_file(f"annotations/image_info_{image_set}.json", {"images": images, "categories": []})
    return [dataset.write_file(f"{directory}/{image['file_name']}") for image in images]


@pytest.mark.parametrize("image_set", ["test2014", "test2017", "test-dev2017"])
def test_server_images_are_read_only_if_server_is_set(dataset, image_set):
    paths = write_test_set(dataset, image_set, image_set.replace("-dev", ""))
    actual = [
        (example.id, example.path, example.captions, example.split)
        for example in dataset.read_corpus("coco", server=image_set).examples
    ]
    assert actual == [(8, paths[1], (), "server"), (9, paths[0], (), "server")]
    dataset.write_coco()
    assert [example.id for example in dataset.read_corpus("coco").examples if example.id > 7] == []


def test_val2014_ignores_splits_and_exclusions(dataset):
    dataset.write_coco(2014)
    dataset.write_karpathy_file("coco", {1: "train", 4: "restval", 5: "val"})
    corpus = dataset.read_corpus("coco", server="val2014", exclude=str(dataset.write_file("exclude.txt", "4")))
    assert [(example.id, example.captions, example.split) for example in corpus.examples] == [
        (image, (), "server") for image in (4, 5, 6, 7)
    ]


def test_missing_files_are_reported(dataset):
    dataset.write_coco(2014)
    assert "Choose from: val2014, test2014" in dataset.capture_error("coco", server=True)
    assert "Unpack image_info_test2014.zip" in dataset.capture_error("coco", server="test2014")
    write_test_set(dataset, directory="elsewhere")
    assert "Unpack test2014.zip" in dataset.capture_error("coco", server="test2014")
    write_test_set(dataset)[0].unlink()
    assert dataset.capture_error("coco", server="test2014").endswith("missing\nFix them, or unpack the images again.")


def test_the_file_name_has_four_fields_for_any_method():
    assert format_server_file_name("val2014", "my_run/seed=1") == "captions_val2014_my-run-seed-1_results.json"
    assert format_server_file_name("test2014", "") == "captions_test2014_captioner_results.json"
