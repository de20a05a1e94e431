"""The image sets of COCO's evaluation server, and the file names that it requires for results.

The names are those of https://cocodataset.org/#captions-eval, under "Upload Results".
"""

import re

# By image set: the file that lists its images, the stem of the archive with that file, and the image directory.
SERVER_SETS = {
    "val2014": ("captions_val2014.json", "annotations_trainval2014", "val2014"),
    "test2014": ("image_info_test2014.json", "image_info_test2014", "test2014"),
    "test2017": ("image_info_test2017.json", "image_info_test2017", "test2017"),
    "test-dev2017": ("image_info_test-dev2017.json", "image_info_test2017", "test2017"),
}


def format_server_file_name(image_set: str, method: str = "captioner") -> str:
    """Return the name of the results file for `image_set`.

    `method` may be any text, such as a run's name. Only its letters and digits are kept, joined by hyphens, because
    underscores separate the fields of the file name.
    """
    name = "-".join(re.findall(r"[A-Za-z0-9]+", method)) or "captioner"
    return f"captions_{image_set}_{name}_results.json"
