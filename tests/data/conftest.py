"""Writes small data sets in their published layouts. Every image is one black pixel."""

import json

import pytest
from PIL import Image

from captioner.data.reading import read_corpus
from captioner.errors import UserError


class SampleDataset:
    """A data set directory `root`. Each option NAME of `data` that reads files has a method `write_NAME`."""

    def __init__(self, root):
        self.root = root

    def write_file(self, name, content=""):
        """Write `content` as text, or as JSON if it is not a string. A `.jpg` without `content` is a valid image."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content == "" and path.suffix.lower() == ".jpg":
            Image.new("RGB", (1, 1)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    def update_json(self, name, mutate):
        content = json.loads((self.root / name).read_text())
        mutate(content)
        self.write_file(name, content)

    def read_corpus(self, kind, **options):
        return read_corpus({"kind": kind, "root": str(self.root), **options})

    def capture_error(self, kind, **options):
        """Return the message of the `UserError` that `read_corpus` must raise."""
        with pytest.raises(UserError) as error:
            self.read_corpus(kind, **options)
        return str(error.value)

    def write_token_file(self, path, names):
        lines = (f"{name}#{index}\tCaption {index} of {name} .\n" for name in names for index in range(2))
        self.write_file(path, "".join(lines))

    def write_flickr8k(self, text_prefix="", image_directory="Flicker8k_Dataset"):
        names = [f"100026820{index}_693b08cb0e.jpg" for index in range(5)]
        self.write_token_file(f"{text_prefix}Flickr8k.token.txt", [*names, "2258277193_586949ec62.jpg.1"])
        for split, split_names in {"train": names[:2], "dev": names[2:3], "test": names[3:4]}.items():
            self.write_file(f"{text_prefix}Flickr_8k.{split}Images.txt", "\n".join(split_names) + "\n")
        for name in names:
            self.write_file(f"{image_directory}/{name}")
            self.write_file(f"__MACOSX/Flicker8k_Dataset/._{name}")
        return names

    def write_flickr30k(self, image_count=20):
        names = [f"{1000268200 + index}.jpg" for index in range(image_count)]
        self.write_token_file("results_20130124.token", names)
        for name in [*names, "readme.txt"]:
            self.write_file(f"flickr30k-images/{name}")
        return names

    def write_coco(self, year=2017, image_prefix="", train=(1, 2, 3), val=(4, 5, 6, 7), is_official=True):
        for image_set, ids in {f"train{year}": train, f"val{year}": val}.items():
            records = [_make_coco_record(image_set, image_id, is_official) for image_id in ids]
            annotations = [
                {"id": 10 * image_index + index, "image_id": image_id, "caption": f"Caption {index}\nof  {image_id}. "}
                for image_index, image_id in enumerate(ids)
                for index in range(2)
            ]
            self.write_file(f"annotations/captions_{image_set}.json", {"images": records, "annotations": annotations})
            for record in records:
                self.write_file(f"{image_prefix}{image_set}/{record['file_name']}")

    def write_karpathy_file(self, dataset, splits):
        """Write `dataset_{dataset}.json`. `splits` maps a file name, or a COCO id, to its split."""
        records = []
        for image, split in splits.items():
            record = {"filename": image, "split": split, "sentences": [{"raw": "A  Dog,\nraw.", "tokens": ["a"]}]}
            if isinstance(image, int):
                image_set = "train2014" if split == "train" else "val2014"
                record |= {"cocoid": image, "filepath": image_set, "filename": f"COCO_{image_set}_{image:012d}.jpg"}
            records.append(record)
        return self.write_file(f"dataset_{dataset}.json", {"images": records, "dataset": dataset})

    def write_karpathy(self):
        self.write_karpathy_file("flickr30k", dict(zip(self.write_flickr30k(3), ("train", "val", "test"), strict=True)))

    def write_table(self):
        names = [f"100026820{index}_693b08cb0e.jpg" for index in range(5)]
        for name in names:
            self.write_file(name)
        rows = "".join(f"{name},A  photo of {name}\n" for name in names)
        return {"file": str(self.write_file("captions.csv", f"image,caption\n{rows}"))}

    def write_folder(self):
        for index in range(5):
            self.write_file(f"100026820{index}_693b08cb0e.jpg")
            self.write_file(f"100026820{index}_693b08cb0e.txt", f"Photo  {index}\n")


def _make_coco_record(image_set, image_id, is_official):
    if not is_official:
        return {"id": image_id, "file_name": f"{image_id}.jpg"}
    name = f"COCO_{image_set}_{image_id:012d}.jpg" if image_set.endswith("2014") else f"{image_id:012d}.jpg"
    return {
        "id": image_id,
        "file_name": name,
        "coco_url": f"http://images.cocodataset.org/{image_set}/{name}",
        "flickr_url": f"http://farm9.staticflickr.com/8186/{1000268200 + image_id}_4e622c8349_z.jpg",
    }


@pytest.fixture
def dataset(tmp_path):
    return SampleDataset(tmp_path / "root")
