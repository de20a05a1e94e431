"""Removal of the images that `data.exclude` lists."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath

from captioner.data.corpus import Corpus, Example
from captioner.data.duplicates import aliases
from captioner.data.readers.records import read_numbered_lines
from captioner.errors import UserError

log = logging.getLogger(__name__)


def exclude_listed_images(corpus: Corpus, file: Path) -> Corpus:
    """Return `corpus` without the images in `file`, each line of which is a file name, path, stem, id or alias.

    Raise `UserError` if `file` matches no image or every image.
    """
    examples_by_key: dict[str, list[Example]] = defaultdict(list)
    for example in corpus.examples:
        for key in {str(example.id), example.path.name, example.path.stem, *example.aliases}:
            examples_by_key[key].append(example)

    lines = [line for _, line in read_numbered_lines(file)]
    matches = [_match_line(line, examples_by_key) for line in lines]
    excluded_ids = {example.id for examples in matches for example in examples}
    if not excluded_ids:
        detail = f"Its first line is {lines[0][:80]!r}" if lines else "It is empty"
        raise UserError(
            f"data.exclude={file} matches no image of {corpus.name}. {detail}. "
            f"List one file name, path or id per line, such as {corpus.examples[0].path.name}, or unset data.exclude."
        )
    remaining = tuple(example for example in corpus.examples if example.id not in excluded_ids)
    if not remaining:
        raise UserError(f"data.exclude={file} matches every image of {corpus.name}. List only the images to exclude.")
    log.info(
        "Excluded %d images of %s that %s lists; %d of its %d lines match no image.",
        len(corpus.examples) - len(remaining),
        corpus.name,
        file,
        matches.count([]),
        len(lines),
    )
    return replace(corpus, examples=remaining)


def _match_line(line: str, examples_by_key: dict[str, list[Example]]) -> list[Example]:
    if line in examples_by_key:
        return examples_by_key[line]
    path = PurePosixPath(line.replace("\\", "/"))
    if candidates := examples_by_key.get(path.name):
        # The list may come from another machine, so its directory only disambiguates files with the same name.
        return [example for example in candidates if example.path.parent.name == path.parent.name] or candidates
    # Aliases come last. Otherwise a COCO id would also remove the unrelated photo that has that id on Flickr.
    return [example for alias in aliases.list_candidates(path.name) for example in examples_by_key.get(alias, ())]
