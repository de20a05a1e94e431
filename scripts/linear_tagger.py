"""Score linear baselines for a Boltzmann machine, on the data, features and vocabulary of its run.

    python scripts/linear_tagger.py RUN val|test

Both are ridge regressions, with the penalty that does best on the validation split. The tagger maps all the backbone's
features to whether an image's captions contain each word. The search maps a bag of words to the machine's whitened
features, and ranks images by cosine as the machine does.
"""

import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from captioner import Captioner
from captioner.data.batching import EncodedSplit
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.inference.tagging import compute_precision, get_boltzmann_machine
from captioner.runtime.distributed import DistributedContext
from captioner.structures import Batch
from captioner.vision.extraction import extract_to_store

PENALTIES = (0.1, 0.3, 1, 3, 10, 30)  # times a tenth of the inputs' mean sum of squares

Regression = Callable[[Tensor], Tensor]


def fit_ridge_regressions(inputs: Tensor, targets: Tensor) -> Iterator[Regression]:
    """Yield the regression from `inputs` to `targets` for each penalty."""
    input_mean, target_mean = inputs.mean(0), targets.mean(0)
    centered = inputs - input_mean
    gram, cross_products = centered.T @ centered, centered.T @ targets
    for penalty in PENALTIES:
        weight = torch.linalg.solve(gram + penalty * gram.diag().mean() / 10 * torch.eye(len(gram)), cross_products)
        yield lambda rows, weight=weight: (rows - input_mean) @ weight + target_mean


def main(run: str, split_name: str) -> None:
    captioner = Captioner.load(run, "cpu")
    machine, checkpoint = get_boltzmann_machine(captioner.model), captioner.checkpoint
    corpus = read_corpus(checkpoint.settings.data)

    def read_split(name: str) -> Batch:
        split = Split.from_corpus(corpus, name, frozenset() if name == "train" else checkpoint.trained_on)
        store = extract_to_store(captioner.extractor, split.files, DistributedContext(captioner.device))
        return EncodedSplit(split, checkpoint.vocabulary, store).read_batch(range(len(split)))

    def get_features(batch: Batch) -> Tensor:
        return batch.regions.features[:, 0, : checkpoint.widths.whole].float()

    def count_words(batch: Batch) -> Tensor:
        return machine.bags.count_per_image(batch.captions, len(batch.regions.mask))

    def score_tagging(regression: Regression, batch: Batch) -> float:
        return float(compute_precision(regression(get_features(batch)), count_words(batch)).mean())

    def score_search(regression: Regression, batch: Batch) -> float:
        scores = regression(machine.encode_queries(batch.captions.tokens)) @ machine.embed_images(batch.regions).T
        return float(((scores >= scores.gather(1, batch.captions.owner[:, None])).sum(1) <= 10).double().mean())

    train, val, reported = map(read_split, ("train", "val", split_name))
    taggers = fit_ridge_regressions(get_features(train), count_words(train).sign())
    searches = fit_ridge_regressions(count_words(train), machine.whiten_features(train.regions))
    precision = score_tagging(max(taggers, key=lambda regression: score_tagging(regression, val)), reported)
    recall = score_search(max(searches, key=lambda regression: score_search(regression, val)), reported)
    print(f"{split_name}: tag_P@5 {precision:.4f}  t2i_R@10 {recall:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
