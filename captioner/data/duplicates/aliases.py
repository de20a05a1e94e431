"""Names that identify a photo across data sets.

A wrong alias would drop an unrelated photo from an evaluation, so an alias is derived only from patterns that a
user's own files do not match by chance. A small number as id or file name is not such a pattern.
"""

import re

_FLICKR_FILE = re.compile(r"([1-9]\d*)_[0-9a-f]{10}(?:_[a-z])?(?:\.\w+)?")  # photo id, secret, size
_FLICKR30K_FILE = re.compile(r"([1-9]\d{4,})(?:\.\w+)?")
_FLICKR_URL = re.compile(r"https?://[\w.]*flickr\.com/(?:\d+/)+([1-9]\d*)_[0-9a-f]+(?:_[a-z])?\.\w+")
_COCO_2014_FILE = re.compile(r"COCO_(?:train|val)2014_0*(\d+)(?:\.\w+)?")
_COCO_2017_FILE = re.compile(r"(?=\d{12}(?:\.|$))0+(\d+)(?:\.\w+)?")
_COCO_URL = re.compile(r"https?://(?:images\.cocodataset\.org/\w+/(?:\w+_)?|mscoco\.org/images/)0*(\d+)(?:\.jpg)?")


def from_file_name(name: str) -> tuple[str, ...]:
    """Return the aliases in the file `name`, if it has the format of Flickr, which Flickr8k keeps, or of COCO 2014."""
    return _parse_alias("flickr", _FLICKR_FILE, name) + _parse_alias("coco", _COCO_2014_FILE, name)


def from_flickr30k_name(name: str) -> tuple[str, ...]:
    """Return the aliases of the file `name`, which is known to be Flickr30k's and is therefore a bare photo id."""
    return _parse_alias("flickr", _FLICKR30K_FILE, name) or from_file_name(name)


def from_coco_record(name: str, coco_url: str, flickr_url: str) -> tuple[str, ...]:
    """Return the sorted aliases in a COCO image record's file `name`, `coco_url` and `flickr_url`."""
    url_aliases = _parse_alias("coco", _COCO_URL, coco_url) + _parse_alias("flickr", _FLICKR_URL, flickr_url)
    return tuple(sorted({*url_aliases, *from_file_name(name)}))


def list_candidates(name: str) -> tuple[str, ...]:
    """Return the aliases that `name` may stand for, where the user lists it as a photo of another data set."""
    return from_flickr30k_name(name) + _parse_alias("coco", _COCO_2017_FILE, name)


def _parse_alias(source: str, pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    match = pattern.fullmatch(text)
    return (f"{source}:{match[1]}",) if match else ()
