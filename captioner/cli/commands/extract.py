"""`captioner extract [OVERRIDE...]`"""

import logging
from functools import partial
from typing import TYPE_CHECKING

from captioner.cli.commands.jobs import handle_interruptions
from captioner.config.command import Command
from captioner.config.composition import run_jobs

if TYPE_CHECKING:
    from captioner.config.schema import TrainConfig
    from captioner.runtime.distributed import DistributedContext

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    run_jobs("extract", _run_job, argv)


def _run_job(config: "TrainConfig", command: Command) -> None:
    command.require_known_keys(config)
    with handle_interruptions():
        from captioner.runtime.launcher import launch_job

        launch_job(partial(_extract_features, config), config.trainer)


def _extract_features(config: "TrainConfig", distributed: "DistributedContext") -> None:
    from captioner.data.reading import read_corpus
    from captioner.storage.digests import compute_file_digests
    from captioner.vision.extraction import extract_to_store
    from captioner.vision.extractor import Extractor, describe_extractor
    from captioner.vision.vlm_extractor import VlmExtractor

    with distributed.synchronize_errors():
        corpus = read_corpus(config.data, trust_code=True)
        paths = [example.path for example in corpus.examples]
        files = dict(zip(compute_file_digests(paths), paths, strict=True))
        train_paths = [example.path for example in corpus.split("train")]
        extractor: Extractor
        if config.vlm is None:
            description = describe_extractor(config)
            extractor = Extractor(description, distributed.device, trust_code=True, training_images=train_paths)
        elif not (extractor := VlmExtractor(config.vlm, distributed.device)).reads_features:
            log.info("%s is trained from pixels with these settings, so there is nothing to extract.", config.vlm.name)
            return
    store = extract_to_store(extractor, files, distributed)
    log.info("The features of all %d images of %s are in %s", len(paths), corpus.name, store.directory.parent)
