"""Combines the models of several checkpoints into one."""

from collections.abc import Sequence

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.errors import UserError
from captioner.generators.ensemble import Ensemble
from captioner.model.model import Model


def build_ensemble_model(checkpoints: Sequence[Checkpoint], models: Sequence[Model]) -> Model:
    """Return a model that averages the generators of `models`, with the first aligner that any of them has.

    `models` are built from `checkpoints`. Raise `UserError` unless they share their features and their vocabulary.
    """
    first = checkpoints[0]
    for number, (checkpoint, model) in enumerate(zip(checkpoints, models, strict=True), start=1):
        conflicts = {
            "has no generator": model.generator is None,
            "has a fine-tuned backbone": model.backbone is not None,
            "has another vocabulary than the first": not checkpoint.vocabulary.has_same_tokens(first.vocabulary),
            "has other regions or another backbone than the first": checkpoint.extractor != first.extractor,
            "has another prompt than the first": _get_prompt(checkpoint) != _get_prompt(first),
        }
        if conflict := next((message for message, applies in conflicts.items() if applies), None):
            raise UserError(f"Run {number} of the ensemble {conflict}. All runs must share features and vocabulary.")
    generators = [model.generator for model in models if model.generator is not None]
    aligner = next((model.aligner for model in models if model.aligner is not None), None)
    ensemble_model = Model(aligner, Ensemble(generators))
    ensemble_model.mean_features = models[0].mean_features
    return ensemble_model.eval()


def _get_prompt(checkpoint: Checkpoint) -> str | None:
    return None if (vlm := checkpoint.settings.vlm) is None else vlm.prompt
