"""Retrieval metrics: recall at k and median rank, from image to text and from text to image."""

import numpy as np

RECALL_CUTOFFS = (1, 5, 10)


def compute_ranking_scores(image_to_text: np.ndarray, text_to_image: np.ndarray) -> dict[str, float]:
    """Return the recalls and median rank of each direction, and `recall_sum`.

    `image_to_text` and `text_to_image` hold, for each query, the 1-based rank of its best true match.
    """
    scores: dict[str, float] = {}
    for direction, ranks in (("i2t", image_to_text), ("t2i", text_to_image)):
        scores |= {f"{direction}_R@{k}": float((ranks <= k).mean()) for k in RECALL_CUTOFFS}
        scores[f"{direction}_median_rank"] = float(np.median(ranks))
    return {**scores, "recall_sum": sum(value for name, value in scores.items() if "R@" in name)}
