"""Search over a user's images or sentences, and over a run's vocabulary."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captioner.alignment.tower import TextTower
from captioner.data.batching import pad_token_ids
from captioner.data.validation import split_user_sentence
from captioner.errors import UserError
from captioner.generators.ensemble import Ensemble
from captioner.inference.matching import IMAGE_CHUNK_SIZE, Matcher
from captioner.model.model import Model
from captioner.runtime.devices import inference_context
from captioner.structures import Regions
from captioner.text.vocabulary import SPECIAL_TOKENS, Vocabulary, remove_special_tokens

_SENTENCE_CHUNK_SIZE = 5 * IMAGE_CHUNK_SIZE


class Match(NamedTuple):
    """A search result. `item` is the image, sentence or word as the caller passed it. A higher `score` is better."""

    item: Any
    score: float


def score_pairs(
    matcher: Matcher, vocabulary: Vocabulary, images: Iterable[Regions], sentences: Sequence[str]
) -> Tensor:
    """Return the scores [N, B], on the CPU, of the N `sentences` against the B images in the batches `images`."""
    words = [split_user_sentence(sentence) for sentence in sentences]
    token_ids = [vocabulary.encode_text(sentence) for sentence in sentences]
    chunks = [slice(start, start + _SENTENCE_CHUNK_SIZE) for start in range(0, len(words), _SENTENCE_CHUNK_SIZE)]
    encoded_chunks: list[Any] = []
    columns = []
    for regions in images:
        device = regions.mask.device
        with inference_context(device, torch.float32):
            encoded_chunks = encoded_chunks or [
                matcher.encode_sentences(pad_token_ids(token_ids[chunk]).to(device), words[chunk]) for chunk in chunks
            ]
            encoded_images = matcher.encode_images(regions)
            columns.append(torch.cat([matcher(encoded_images, chunk) for chunk in encoded_chunks]).cpu())
    return torch.cat(columns, dim=1)


def require_known_word(matcher: Matcher, vocabulary: Vocabulary, sentence: str) -> None:
    """Raise `UserError` if `matcher` can encode no word of `sentence`, because its scores would be arbitrary."""
    words, has_own_tokenizer = split_user_sentence(sentence), isinstance(getattr(matcher, "encoder", None), TextTower)
    if not words or not (has_own_tokenizer or remove_special_tokens(vocabulary.encode(words))):
        raise UserError(f"This run knows no word of {sentence!r}. Use words like those of its captions.")


def select_top_matches(items: Sequence[Any], scores: Tensor, count: int) -> list[Match]:
    """Return the `count` of `items` with the highest `scores`, best first. Ties keep their order."""
    if count < 1:
        raise UserError(f"count, the number of results, must be 1 or more; got {count}.")
    indices = scores.argsort(descending=True, stable=True)[:count].tolist()
    return [Match(items[index], float(scores[index])) for index in indices]


def find_nearest_words(model: Model, vocabulary: Vocabulary, word: str, count: int) -> list[Match]:
    """Return the `count` words nearest to `word` by cosine, in the generator's or else the aligner's embedding."""
    known_words = [candidate for candidate in split_user_sentence(word) if candidate in vocabulary]
    if len(known_words) != 1 or len(word.split()) != 1:
        raise UserError(f"word must be a single word of this run's vocabulary; got {word!r}.")
    (query,) = known_words
    if model.generator is not None:
        generator = model.generator
        vectors = (generator.members[-1] if isinstance(generator, Ensemble) else generator).get_word_vectors()
    elif model.aligner is not None and hasattr(model.aligner.encoder, "embedding"):
        vectors = model.aligner.encoder.get_parameter("embedding.weight")
    else:
        raise UserError("This run has no word embedding. Use one with a generator or a recurrent encoder.")
    word_ids = [index for index in range(len(SPECIAL_TOKENS), len(vocabulary)) if index not in vocabulary.format_ids]
    vectors = vectors.detach()[word_ids]
    similarities = torch.cosine_similarity(vectors, vectors[vocabulary.words.index(query)][None])
    matches = select_top_matches(vocabulary.words, similarities.cpu(), count + 1)
    return [match for match in matches if match.item != query][:count]
