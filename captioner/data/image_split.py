"""One split of a corpus, with each image identified by the digest of its file."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice
from pathlib import Path

from captioner.data.corpus import Corpus, Example
from captioner.data.duplicates.seen_images import build_identifiers, match_exactly, match_perceptually
from captioner.errors import UserError
from captioner.storage.digests import compute_digest, compute_file_digests
from captioner.text.vocabulary import split_words


@dataclass(frozen=True)
class Split:
    """The `examples` of one split and the `digests` of their image files.

    `excluded_count` is the number of images that were removed because the model was trained on them.
    """

    examples: Sequence[Example]
    digests: Sequence[str]
    excluded_count: int = 0

    @classmethod
    def from_corpus(cls, corpus: Corpus, name: str, trained_on: Set[str] = frozenset()) -> "Split":
        """Return the split `name` of `corpus`, without the images in `trained_on` and their near-duplicates.

        `trained_on` holds a training split's `identifiers`. Raise `UserError` if no image remains.
        """
        examples = corpus.split(name)
        if not examples:
            split_names = ", ".join(sorted({example.split for example in corpus.examples}))
            raise UserError(
                f"{corpus.name} has no images in the split '{name}'. "
                f"It has: {split_names} (from {corpus.split_source})."
            )
        digests = compute_file_digests([example.path for example in examples])
        unseen = cls(examples, digests)._exclude_images(match_exactly(examples, digests, trained_on))
        unseen = unseen._exclude_images(match_perceptually(unseen.examples, trained_on, corpus.examples))
        if not unseen:
            raise UserError(f"The model trains on every photo of {corpus.name}'s {name} split. Use other photos.")
        return unseen

    def _exclude_images(self, is_excluded: Sequence[bool]) -> "Split":
        is_kept = [not excluded for excluded in is_excluded]
        examples, digests = tuple(compress(self.examples, is_kept)), tuple(compress(self.digests, is_kept))
        return Split(examples, digests, self.excluded_count + sum(is_excluded))

    def __len__(self) -> int:
        return len(self.examples)

    def take_first(self, count: int) -> "Split":
        """Return a split of the first `count` images."""
        return Split(self.examples[:count], self.digests[:count], self.excluded_count)

    @property
    def files(self) -> dict[str, Path]:
        """The path of each image, by digest."""
        return {digest: example.path for digest, example in zip(self.digests, self.examples, strict=True)}

    @cached_property
    def identifiers(self) -> frozenset[str]:
        """The images' digests, aliases and perceptual hashes, which match them under other names and encodings."""
        return frozenset(build_identifiers(self.examples, self.digests))

    @property
    def fingerprint(self) -> str:
        """A digest of the image contents and captions, in order. It does not depend on the paths."""
        return compute_digest([self.digests, [example.captions for example in self.examples]])

    @property
    def captions(self) -> list[str]:
        """The raw captions, in image order."""
        return [caption for example in self.examples for caption in example.captions]

    @cached_property
    def words(self) -> list[list[str]]:
        """The words of each caption, in image order."""
        return [split_words(caption) for caption in self.captions]

    @property
    def words_by_image(self) -> list[list[list[str]]]:
        """`words`, grouped by image."""
        captions = iter(self.words)
        return [list(islice(captions, len(example.captions))) for example in self.examples]
