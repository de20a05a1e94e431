import pytest


def get_captions_and_splits(corpus):
    return {example.id: (example.captions, example.split) for example in corpus.examples}


def test_text_files_are_read_from_split_directories(dataset):
    texts = {"Train/a.b.jpg": "Train/a.b.txt", "valid/x/a.JPG": "valid/x/a.TXT", "test/é.jpg": "test/e\u0301.jpg.txt"}
    for image, text in texts.items():
        dataset.write_file(image)
        dataset.write_file(text, "\ufeffOne, two\r\n\r\n42\r\n")
    dataset.write_file("Train/._a.b.jpg", "a resource fork")
    dataset.write_file("README.txt", "Not a caption")
    captions = ("One, two", "42")
    assert get_captions_and_splits(dataset.read_corpus("folder")) == {
        "Train/a.b.jpg": (captions, "train"),
        "valid/x/a.JPG": (captions, "val"),
        "test/é.jpg": (captions, "test"),
    }
    dataset.write_file("loose.jpg")
    assert "these have none:\n  " + str(dataset.root / "loose.jpg") in dataset.capture_error("folder")


def test_an_image_with_no_text_file_is_rejected_or_counted(dataset):
    dataset.write_folder()
    dataset.write_file("bare.jpg")
    assert "bare.jpg: it has no caption" in dataset.capture_error("folder")
    assert dataset.read_corpus("folder", skip_bad=True).skipped == 1


@pytest.mark.parametrize("at_root", [False, True])
def test_hugging_faces_layouts(dataset, at_root):
    dataset.write_file("train/1.jpg")
    dataset.write_file("validation/1.jpg")
    if at_root:
        dataset.write_file("metadata.csv", "file_name,text\ntrain/1.jpg,one\nvalidation/1.jpg,two\n")
    else:
        dataset.write_file("train/metadata.csv", "file_name,text\n1.jpg,one\n")
        dataset.write_file("validation/metadata.jsonl", {"file_name": "1.jpg", "caption": "two"})
    assert get_captions_and_splits(dataset.read_corpus("folder")) == {
        "train/1.jpg": (("one",), "train"),
        "validation/1.jpg": (("two",), "val"),
    }


def test_a_directory_without_captions_is_rejected(dataset):
    assert "does not exist. Set data.root" in dataset.capture_error("folder")
    dataset.write_file("a.jpg")
    assert "data=table" in dataset.capture_error("folder")
    dataset.write_file("metadata.csv")
    dataset.write_file("metadata.jsonl")
    assert "holds both" in dataset.capture_error("folder")
