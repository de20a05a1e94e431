"""The work of each process in an evaluation. Only rank 0 writes files."""

import logging
from collections.abc import Mapping
from functools import reduce
from itertools import chain
from operator import or_
from pathlib import Path
from statistics import fmean
from typing import Any

from captioner.data.corpus import SERVER, Corpus, ImageId
from captioner.data.duplicates.seen_images import recover_hashes
from captioner.data.image_split import Split
from captioner.data.prompted_split import encode_split, open_feature_source
from captioner.data.readers.coco_server import format_server_file_name
from captioner.data.reading import read_corpus
from captioner.errors import UserError
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.request import EvaluationRequest
from captioner.evaluation.result_files.directory import EvaluationDirectory, format_predictions, format_references
from captioner.evaluation.result_files.manifest import EvaluationInputs
from captioner.evaluation.result_files.staleness import get_recorded_path, hash_examples
from captioner.generators.ensemble import Ensemble
from captioner.inference.captioner import Captioner
from captioner.inference.uncertainty import (
    compute_calibration_error,
    compute_caption_uncertainty,
    compute_confidence_bins,
)
from captioner.metrics.coco_files import PREDICTIONS, REFERENCES, UNCERTAINTY
from captioner.metrics.meteor import compute_meteor
from captioner.metrics.sweep import METRICS
from captioner.runtime.distributed import DistributedContext
from captioner.storage.json_files import replace_non_finite

log = logging.getLogger(__name__)


def run_evaluation(request: EvaluationRequest, distributed: DistributedContext) -> dict[str, Any]:
    """Evaluate `request`, and return the content of metrics.json on rank 0 and an empty dictionary elsewhere."""
    config, split_name = request.config, request.config.split
    with distributed.synchronize_errors():
        captioner = Captioner.load(
            request.checkpoint_paths, distributed.device, request.trust_code, request.regions_file
        )
        decoder = captioner.checkpoint.build_decoder(captioner.model, config.decode, config.rerank, request.trust_code)
        if decoder is None and split_name == SERVER:
            raise UserError("split=server needs captions, but this run has generator=none. Use another run.")
        corpus = read_corpus(config.data, trust_code=request.trust_code)
        trained_on = [
            recover_hashes(member.trained_on, member.settings.data)
            for member in captioner.checkpoints
            if split_name in ("val", "test")
        ]
        split = Split.from_corpus(corpus, split_name, frozenset().union(*trained_on))
        split = split.take_first(config.limit or len(split))
        directory = EvaluationDirectory(request.select_directory(corpus.split(split_name)), config.overwrite)
        inputs = _describe_inputs(request, corpus, directory.path)
        if split_name == SERVER:
            file_names = [format_server_file_name(config.data.get_option("server"))]
        else:
            file_names = [METRICS, REFERENCES, PREDICTIONS]
            file_names += [UNCERTAINTY] if isinstance(captioner.model.generator, Ensemble) else []
        directory.check_writable(file_names)
        extractor = captioner.extractor
    store = open_feature_source(extractor, split.files, distributed)
    data = encode_split(split, captioner.checkpoint.vocabulary, store, extractor, config.prompt)
    evaluator = Evaluator(captioner.model, decoder, data, distributed)
    context = _describe_context(request, corpus, split, captioner.checkpoint.global_step)

    captions = evaluator.generate_captions()
    predictions, references, meteor_score = format_predictions(captions), format_references(split.examples), None
    # Predictions are saved before scoring, so that a failure there does not lose them.
    with distributed.synchronize_errors():
        if distributed.is_global_zero and split_name == SERVER:
            directory.save_file(file_names[0], predictions)
            log.info("Wrote %d captions in %s", len(predictions), directory.path / file_names[0])
        elif distributed.is_global_zero:
            meteor_score = directory.get_meteor(predictions, references)
            directory.save_predictions(inputs, predictions, references)
    if split_name == SERVER:
        return context if distributed.is_global_zero else {}

    texts = [member.text for member in captioner.checkpoints]
    training_text = reduce(or_, texts) if all(text.counts for text in texts) else None  # An export has none.
    scores = evaluator.compute_scores(captions, training_text=training_text, rank_by=config.rank_by)
    uncertainty_scores, uncertainties = _measure_uncertainty(evaluator, captions)
    scores |= uncertainty_scores
    if not distributed.is_global_zero:
        return {}
    if captions:
        context |= {"decode": config.decode.to_dict(), "rerank": config.rerank.to_dict()}
        context |= {"intervals": evaluator.scorer.intervals(captions), "signature": evaluator.scorer.signature}
        if config.meteor:
            meteor_score = compute_meteor(captions, {example.id: example.captions for example in split.examples})
        scores |= {} if meteor_score is None else {"METEOR": meteor_score}
        for note in evaluator.scorer.notes:
            log.info("%s", note)
    metrics: dict[str, Any] = replace_non_finite(scores | context)
    directory.save_predictions(inputs, predictions, references)  # Another evaluation may have replaced them.
    if uncertainties:
        directory.save_file(UNCERTAINTY, uncertainties)
    directory.save_file(METRICS, metrics)
    log.info("Wrote %s and %s in %s", PREDICTIONS, METRICS, directory.path)
    return metrics


def _describe_inputs(request: EvaluationRequest, corpus: Corpus, directory: Path) -> EvaluationInputs:
    config = request.config
    recorded_paths = [get_recorded_path(path, directory) for path in request.checkpoint_paths]
    return EvaluationInputs(
        checkpoints=[list(pair) for pair in zip(recorded_paths, request.checkpoint_digests, strict=True)],
        data=config.data.to_dict(),
        split=config.split,
        split_digest=hash_examples(corpus.split(config.split)),
        is_default_directory=config.out is None or directory == request.default_directory,
    )


def _describe_context(request: EvaluationRequest, corpus: Corpus, split: Split, step: int) -> dict[str, Any]:
    """Return the entries of metrics.json that say what was evaluated."""
    checkpoint_path, *member_paths = map(str, request.checkpoint_paths)
    return {
        "data": corpus.name,
        "split": request.config.split,
        "split_source": corpus.split_source,
        "images": len(split),
        "left_out_as_trained_on": split.excluded_count,
        "skipped": corpus.skipped,
        "checkpoint": checkpoint_path,
        "step": step,
        **({} if request.config.prompt is None else {"prompt": request.config.prompt}),
        **({"ensemble": member_paths} if member_paths else {}),
    }


def _measure_uncertainty(
    evaluator: Evaluator, captions: Mapping[ImageId, str]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the calibration and uncertainty scores, and for an ensemble the content of uncertainty.json."""
    generator, data, distributed = evaluator.model.generator, evaluator.data, evaluator.distributed
    if generator is None:
        return {}, []
    bins = distributed.map_sharded(
        lambda chunk: compute_confidence_bins(generator, data.read_batch(chunk)),
        evaluator.scoring_chunks,
        "Calibration",
    )
    scores = {"calibration_error": compute_calibration_error(bins)}
    if not isinstance(generator, Ensemble):
        return scores, []

    def measure_chunk(chunk: range) -> list[dict[str, Any]]:
        image_ids = [data.split.examples[index].id for index in chunk]
        chunk_captions = [captions[image_id] for image_id in image_ids]
        values = compute_caption_uncertainty(generator, data.vocabulary, data.read_regions(chunk), chunk_captions)
        return [{"image_id": image_id, **value} for image_id, value in zip(image_ids, values, strict=True)]

    records = list(chain.from_iterable(distributed.map_sharded(measure_chunk, evaluator.scoring_chunks, "Uncertainty")))
    scores |= {f"{source}_uncertainty": fmean(record[source] for record in records) for source in ("data", "model")}
    return scores, records
