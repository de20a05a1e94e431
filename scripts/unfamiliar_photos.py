"""Measure whether an ensemble's uncertainty separates unfamiliar photos from those of its own data set.

    python scripts/unfamiliar_photos.py RUN IMAGE_OR_DIRECTORY...

It captions the photos and the run's validation split. The AUROC is the probability that an unfamiliar photo's caption
has the higher uncertainty, so 0.5 is no separation. Its 95% interval comes from resampling both sets.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from captioner import Captioner
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.inference.uncertainty import Uncertainty, compute_caption_uncertainty
from captioner.vision.image_files import find_images


def compute_auroc(familiar: np.ndarray, unfamiliar: np.ndarray) -> float:
    return float(np.sign(unfamiliar[:, None] - familiar).mean() + 1) / 2


def main(run: str, *photos: str) -> None:
    captioner = Captioner.load(run)
    checkpoint = captioner.checkpoint
    decoder = checkpoint.build_decoder(captioner.model)
    split = Split.from_corpus(read_corpus(checkpoint.settings.data), "val", checkpoint.trained_on)

    def measure_uncertainty(paths: Iterable[Path]) -> list[Uncertainty]:
        results = []
        for regions in captioner.extract_regions(paths):
            captions = decoder.generate_captions(regions)
            results += compute_caption_uncertainty(decoder.generator, decoder.vocabulary, regions, captions)
        return results

    familiar = measure_uncertainty([example.path for example in split.examples])
    unfamiliar = measure_uncertainty(find_images(map(Path, photos)))
    print(f"{len(familiar)} familiar photos, {len(unfamiliar)} unfamiliar")
    random = np.random.default_rng(0)
    for component in ("model", "data"):
        groups = [np.array([result[component] for result in results]) for results in (familiar, unfamiliar)]
        resamples = [compute_auroc(*(random.choice(values, len(values)) for values in groups)) for _ in range(1000)]
        low, high = np.percentile(resamples, [2.5, 97.5])
        means = f"means {groups[0].mean():.3f} and {groups[1].mean():.3f} nats"
        print(f"{component} uncertainty: AUROC {compute_auroc(*groups):.3f} ({low:.3f} to {high:.3f}); {means}")


if __name__ == "__main__":
    main(*sys.argv[1:])
