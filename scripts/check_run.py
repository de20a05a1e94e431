"""Check on the validation split that a run's scores come from its images.

    python scripts/check_run.py RUN

It scores the run with each image paired with another's captions, and captions 200 image files live, one at a time.
"""

import sys
from dataclasses import replace

from captioner import Captioner
from captioner.data.batching import EncodedSplit
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.evaluation.evaluator import Evaluator
from captioner.runtime.distributed import DistributedContext
from captioner.vision.extraction import extract_to_store
from captioner.vision.images import load_image


def main(run: str) -> None:
    captioner, distributed = Captioner.load(run), DistributedContext()
    checkpoint = captioner.checkpoint
    split = Split.from_corpus(read_corpus(checkpoint.settings.data), "val", checkpoint.trained_on)
    store = extract_to_store(captioner.extractor, split.files, distributed)

    def build_evaluator(split: Split) -> Evaluator:
        data = EncodedSplit(split, checkpoint.vocabulary, store)
        return Evaluator(captioner.model, checkpoint.build_decoder(captioner.model), data, distributed)

    offset = len(split) // 2
    evaluator = build_evaluator(replace(split, digests=[*split.digests[offset:], *split.digests[:offset]]))
    scores = evaluator.compute_scores(evaluator.generate_captions())
    print("With shuffled images:", {name: round(value, 3) for name, value in scores.items()})

    sample = split.take_first(200)
    stored_captions = build_evaluator(sample).generate_captions()
    match_count = sum(captioner.caption(load_image(e.path)) == stored_captions[e.id] for e in sample.examples)
    print(f"Live and stored features give the same caption for {match_count} of {len(sample)} images.")


if __name__ == "__main__":
    main(*sys.argv[1:])
