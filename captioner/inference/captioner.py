"""The Python interface to a trained model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import torch
from tqdm import tqdm

from captioner.alignment.aligner import Aligner
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.decoding.decoder import Candidate, CaptionDecoder
from captioner.errors import UserError
from captioner.grounding.boxes import Box, to_pixel_boxes, to_relative_boxes
from captioner.grounding.phrases import Phrase, align_sentences
from captioner.grounding.region_captions import RegionCaption, select_salient_regions
from captioner.inference.dreaming import find_dream_neighbors
from captioner.inference.ensemble import build_ensemble_model
from captioner.inference.matching import IMAGE_CHUNK_SIZE, build_matcher
from captioner.inference.search import Match, find_nearest_words, require_known_word, score_pairs, select_top_matches
from captioner.inference.tagging import compute_joint_activations, get_boltzmann_machine, predict_tags
from captioner.inference.uncertainty import Uncertainty, compute_caption_uncertainty
from captioner.runtime.devices import resolve_device
from captioner.runtime.distributed import DistributedContext
from captioner.storage.digests import compute_file_digests
from captioner.structures import Regions
from captioner.vision.extraction import extract_to_store, find_color_entries
from captioner.vision.extractor import Extractor, relocate_files
from captioner.vision.images import BadImageError, ImageSource, build_bad_images_error, get_path, read_image_size
from captioner.vision.inputs import ImageInput, Images, convert_to_source, is_single_image, list_images, list_sources
from captioner.vision.store import FeatureStore
from captioner.vision.vlm_extractor import VlmExtractor
from captioner.vision.vlm_store import attach_prompts

Run = str | os.PathLike[str]
Prompt = str | Sequence[str | None] | None

_BAD_IMAGE_HINT = "Check their paths, replace them, or omit them (on the command line, with --skip-bad)."


class ImageCaption(NamedTuple):
    """A caption with the path of its image, which is None for an in-memory image."""

    path: Path | None
    caption: str


class Captioner:
    """A trained model, as in `Captioner.load("runs/first").caption(["dog.jpg", "beach.png"])`.

    An `image` is a path, a PIL image, the bytes of an image file, a binary file object, or a NumPy array or tensor of
    gray, RGB or RGBA values with the shape [H, W], [H, W, C] or [C, H, W]. Floating-point values are from 0 to 1.
    `images` is one of those, an iterable of them, a directory, or a 4-D array or tensor.

    A box is `(x0, y0, x1, y1)`, in pixels of the image after its EXIF orientation is applied. Every method raises
    `UserError` for invalid input, for an unreadable image, and if the run lacks a component that the method needs.
    """

    def __init__(self, checkpoints: Sequence[Checkpoint], device: torch.device, trust_code: bool = False) -> None:
        """Build the model of `checkpoints` on `device`. `Captioner.load` takes paths instead."""
        self.checkpoints, self.checkpoint = checkpoints, checkpoints[0]
        self.device, self.trust_code = device, trust_code
        models = [checkpoint.build_inference_model(trust_code, device) for checkpoint in checkpoints]
        self.model = (models[0] if len(models) == 1 else build_ensemble_model(checkpoints, models)).to(device)

    @classmethod
    def load(
        cls,
        run: Run | Sequence[Run],
        device: str | torch.device | None = None,
        trust_code: bool = False,
        regions_file: str | os.PathLike[str] | None = None,
    ) -> "Captioner":
        """Load `run`, which is a run directory, a checkpoint, an export or a hub repository, and return its model.

        It may also be a pretrained vision-language model, as a hub repository or a directory.
        A list of runs gives an ensemble that averages their generators' probabilities. They must share their features
        and their vocabulary. The default `device` is a GPU if there is one. A checkpoint that names a class from
        outside this package is rejected unless `trust_code` is set. `regions_file` replaces the file of boxes,
        features or detector weights that the run was trained with, or the directory of its vision-language model.
        """
        selected_device = resolve_device(device)
        runs = [run] if isinstance(run, str | os.PathLike) else run
        if not runs:
            raise UserError(f"run must be a run directory, a checkpoint, or a list of one or more; got {run!r}.")
        checkpoints = [Checkpoint.load(Path(path)) for path in runs]
        if regions_file:
            path = str(Path(regions_file).expanduser().absolute())
            locations = {"regions": {"file": path, "weights": path}, "backbone": {"file": path}}
            for checkpoint in checkpoints:
                checkpoint.extractor = relocate_files(checkpoint.extractor, locations)
                if vlm := checkpoint.settings.vlm:
                    checkpoint.config = checkpoint.config | {"vlm": vlm.replace(name=path).to_dict()}
        return cls(checkpoints, selected_device, trust_code)

    @cached_property
    def extractor(self) -> Extractor:
        """The run's region proposer and backbone, with any fine-tuned weights."""
        if (vlm := self.checkpoint.settings.vlm) is not None:
            return VlmExtractor(vlm, self.device)
        fine_tuned_weights = self.model.backbone.get_named_weights() if self.model.backbone is not None else None
        return Extractor(self.checkpoint.extractor, self.device, self.trust_code, fine_tuned_weights)

    @property
    def aligner(self) -> Aligner:
        """The module that scores words against regions. Reading it raises `UserError` if the run has none."""
        if self.model.aligner is None:
            raise UserError("This run was trained with no aligner. Use another, such as one of experiment=end_to_end.")
        return self.model.aligner

    @overload
    def caption(self, images: ImageSource, *, with_paths: Literal[False] = False, **decode: Any) -> str: ...
    @overload
    def caption(
        self, images: Sequence[ImageInput], *, with_paths: Literal[False] = False, **decode: Any
    ) -> list[str]: ...
    @overload
    def caption(self, images: Images, *, with_paths: bool = False, **decode: Any) -> Any: ...
    def caption(self, images: Images, *, with_paths: bool = False, **decode: Any) -> Any:
        """Return a caption if `images` is one image, or a list of captions for a directory, a batch or an iterable.

        With `with_paths`, each caption is an `ImageCaption(path, caption)`. `decode` holds the options of `n_best`,
        `rerank` and `prompt` included.
        """
        is_single = is_single_image(images)
        sources = [convert_to_source(images)] if is_single else list_sources(images)
        captions = [candidates[0].caption for candidates in self.n_best(sources, 1, **decode)]
        results = list(map(ImageCaption, map(get_path, sources), captions)) if with_paths else captions
        return results[0] if is_single else results

    def n_best(
        self,
        images: Images,
        count: int,
        rerank: str | Mapping[str, Any] | None = None,
        prompt: Prompt = None,
        **decode: Any,
    ) -> list[list[Candidate]]:
        """Return up to `count` captions for each of `images`, best first.

        Each is a `Candidate(caption, log_probability, score)`, and they are ordered by `score`. `count` is at most the
        beam size or the number of samples. `decode` overrides the run's own settings, as in `beam_size=5` or
        `kind="sample", top_p=0.9`. `rerank` is "consensus", "alignment" or "none", or a mapping with that `kind` and
        its options. The default is the run's own.

        `prompt`, for a vision-language model, is one text or a list with one for each image. It replaces `{prompt}` in
        the run's own prompt or, if there is no such placeholder, all of it.
        """
        decoder = self._build_decoder(rerank, decode)
        batches = self.extract_regions(images, with_boxes=decoder.reads_boxes, prompt=prompt)
        return [candidates for regions in batches for candidates in decoder.generate_candidates(regions, count)]

    def caption_with_uncertainty(
        self,
        images: Images,
        count: int = 1,
        rerank: str | Mapping[str, Any] | None = None,
        prompt: Prompt = None,
        **decode: Any,
    ) -> list[tuple[list[Candidate], Uncertainty]]:
        """Return, for each of `images`, a pair of its `n_best` candidates and the `uncertainty` of the best one.

        `count`, `rerank`, `prompt` and `decode` are as in `n_best`. Each image's features are extracted only once.
        """
        decoder, generator = self._build_decoder(rerank, decode), self.model.generator
        assert generator is not None
        results: list[tuple[list[Candidate], Uncertainty]] = []
        for regions in self.extract_regions(images, with_boxes=decoder.reads_boxes, prompt=prompt):
            candidates = decoder.generate_candidates(regions, count)
            captions = [first.caption for first, *_ in candidates]
            uncertainties = compute_caption_uncertainty(generator, self.checkpoint.vocabulary, regions, captions)
            results += zip(candidates, uncertainties, strict=True)
        return results

    def uncertainty(self, images: Images, captions: Sequence[str], prompt: Prompt = None) -> list[Uncertainty]:
        """Return the generator's uncertainty, in nats, about each of `captions`, which has one for each of `images`.

        Each result is `{"data", "model", "words": [{"word", "data", "model"}, ...]}`, whose outer values are the
        means over its words. `data` is the expected entropy (aleatoric uncertainty). `model` is the mutual information
        (epistemic uncertainty), which is 0 unless the run has posterior samples or is an ensemble. `prompt` is as in
        `n_best`.
        """
        sources, generator = list_images(images), self.model.generator
        if generator is None:
            raise UserError("This run was trained with generator=none, so it has no uncertainty. Use another run.")
        if len(sources) != len(captions):
            raise UserError(f"captions must have one for each of the {len(sources)} images; got {len(captions)}.")
        results: list[Uncertainty] = []
        for regions in self.extract_regions(sources, with_boxes=generator.reads_boxes, prompt=prompt):
            batch_captions = captions[len(results) : len(results) + len(regions.mask)]
            results += compute_caption_uncertainty(generator, self.checkpoint.vocabulary, regions, batch_captions)
        return results

    def tag(self, images: Images, count: int = 10) -> list[dict[str, float]]:
        """Return, for each of `images`, its `count` most probable content words as `{word: probability}`, best first.

        The run must have a Boltzmann machine. An image's probabilities sum to 1 over all the content words.
        """
        return predict_tags(get_boltzmann_machine(self.model), self.extract_regions(images, with_boxes=False), count)

    def joint(self, images: Images) -> torch.Tensor:
        """Return the Boltzmann machine's joint layer for each of `images`, as a tensor [B, D] on the CPU.

        Each value is the probability that a joint unit is active, given the image alone.
        """
        machine = get_boltzmann_machine(self.model)
        return compute_joint_activations(machine, self.extract_regions(images, with_boxes=False))

    def dream(self, images: Images, words: str, **options: int) -> list[list[Any]]:
        """Return the nearest of `images` at each step of the Boltzmann machine's Gibbs chain, with `words` clamped.

        The result has a list of images, nearest first, for the initial state and for each step. The `options` are
        `steps` (default 30), `count` (images per step, default 4), `chains` (independent chains whose features are
        averaged, default 10) and `seed` (default 0). The features of image files are added to the feature store.
        """
        machine, sources = get_boltzmann_machine(self.model), list_images(images)
        batches = self.extract_regions(sources, update_store=True)
        indices_by_step = find_dream_neighbors(machine, self.checkpoint.vocabulary, batches, words, **options)
        return [[sources[index] for index in indices] for indices in indices_by_step]

    def align(self, image: ImageInput, sentence: str, beta: float | None = None) -> list[Phrase]:
        """Split `sentence` into phrases, and return each with its box in `image`.

        Each is a `Phrase(start, end, phrase, box, score)`, where `start` and the exclusive `end` index
        `sentence.split()`. A higher `beta` gives longer phrases. Its default is the run's `alignment.phrase_beta`.
        The run must have an aligner.
        """
        require_known_word(self.aligner, self.checkpoint.vocabulary, sentence)
        regions, boxes = self._extract_with_pixel_boxes(image)
        (alignment,) = align_sentences(self.aligner, self.checkpoint.vocabulary, regions, [sentence], beta)
        return alignment.split_phrases(sentence, boxes)

    def caption_regions(self, image: ImageInput, count: int = 5) -> list[RegionCaption]:
        """Return a `RegionCaption(phrase, box, score)` for each of up to `count` salient boxes of `image`.

        Duplicates are suppressed. The run must have an aligner and a describer, as `experiment=end_to_end` and
        `stage=region_captions` train.
        """
        decoder, (regions, boxes) = self._region_decoder, self._extract_with_pixel_boxes(image)
        if count < 1:
            raise UserError(f"count, the number of boxes, must be 1 or more; got {count}.")
        isolated_boxes = regions.isolate_boxes()
        if not len(isolated_boxes.mask):
            return []
        phrases = decoder.generate_captions(isolated_boxes)
        return select_salient_regions(self.aligner, self.checkpoint.vocabulary, regions, phrases, boxes, count)

    def caption_boxes(self, image: ImageInput, boxes: Sequence[Box]) -> list[str]:
        """Return a phrase for each of `boxes` in `image`. A box is `(x0, y0, x1, y1)` in the upright image's pixels.

        The run must have a describer, as `experiment=end_to_end` and `stage=region_captions` train.
        """
        decoder = self._region_decoder
        for box in boxes:
            if not (len(box) == 4 and box[0] < box[2] and box[1] < box[3]):
                raise UserError(f"A box must be x0, y0, x1, y1 in pixels, with x0 < x1 and y0 < y1; got {box!r}.")
        if not boxes:
            return []
        source = convert_to_source(image)
        (regions,) = self.extractor.extract_batches([source], to_relative_boxes(boxes, read_image_size(source))[None])
        return decoder.generate_captions(regions.isolate_boxes())

    def search(self, images: Images, query: str, count: int = 10, by: str | None = None) -> list[Match]:
        """Return the `count` of `images` that best match the sentence `query`, best first, as `Match(item, score)`.

        `by` is "alignment", "machine" or "perplexity". The default is the first of those that the run supports. The
        features of image files are added to the feature store, so only their first search is slow.
        """
        matcher, sources, vocabulary = build_matcher(self.model, by), list_images(images), self.checkpoint.vocabulary
        require_known_word(matcher, vocabulary, query)
        if not sources:
            raise UserError("images is empty. Pass a directory or a list of one or more images to search.")
        scores = score_pairs(matcher, vocabulary, self.extract_regions(sources, update_store=True), [query])
        return select_top_matches(sources, scores[0], count)

    def search_sentences(
        self, image: ImageInput, sentences: Sequence[str], count: int = 10, by: str | None = None
    ) -> list[Match]:
        """Return the `count` of `sentences` that best match `image`, best first, as `Match(item, score)`.

        `by` is as in `search`, and a pair has the same score in both methods.
        """
        if isinstance(sentences, str) or not sentences:
            raise UserError(f"sentences must be a list of one or more strings; got {sentences!r}.")
        matcher = build_matcher(self.model, by)
        scores = score_pairs(matcher, self.checkpoint.vocabulary, self.extract_regions([image]), sentences)
        return select_top_matches(sentences, scores[:, 0], count)

    def nearest_words(self, word: str, count: int = 10) -> list[Match]:
        """Return the `count` nearest neighbors of `word` by cosine similarity, nearest first, as `Match(item, score)`.

        `word` must be in the run's vocabulary. The embedding is the generator's, or the aligner's if there is none.
        """
        return find_nearest_words(self.model, self.checkpoint.vocabulary, word, count)

    def extract_regions(
        self, images: Images, update_store: bool = False, with_boxes: bool = True, prompt: Prompt = None
    ) -> Iterator[Regions]:
        """Yield the features of `images` in order, as batches of `Regions` on the model's device.

        A file's features are read from the feature store if it has them. With `update_store`, missing features are
        added to it, provided that every image is a file and the store is writable. Without `with_boxes`, the whole
        image is the only region, and no detector runs. A vision-language model's batches are its own inputs, with
        `prompt` as in `n_best`.
        """
        sources = list_sources(images)
        if not isinstance(extractor := self.extractor, VlmExtractor):
            if prompt is not None:
                raise UserError(f"prompt needs a vision-language model, and this run is not one; got {prompt!r:.60}.")
            yield from self._read_regions(sources, update_store, with_boxes, IMAGE_CHUNK_SIZE)
            return
        prompts = iter(extractor.encode_prompts(_list_prompts(prompt, len(sources))))
        for inputs in self._read_regions(
            sources, update_store and extractor.reads_features, True, extractor.chunk_size
        ):
            yield attach_prompts(inputs, list(islice(prompts, len(inputs.mask))))

    def _read_regions(
        self, sources: Sequence[ImageSource], update_store: bool, with_boxes: bool, chunk_size: int
    ) -> Iterator[Regions]:
        paths = {index: path for index, path in enumerate(map(get_path, sources)) if path and os.path.isfile(path)}  # noqa: PTH113
        digests = dict(zip(paths, compute_file_digests(list(paths.values())), strict=True))
        files = {digests[index]: path for index, path in paths.items()}
        if update_store and paths and len(paths) == len(sources) and self._store.is_writable():
            store = extract_to_store(self.extractor, files, DistributedContext(self.device), _BAD_IMAGE_HINT)
        else:
            store = self._store
            store.entries = {**(store.entries or {}), **find_color_entries(files)}
            store.refresh()
        stored_digests = {index: digest for index, digest in digests.items() if digest in store}
        unstored_sources = [source for index, source in enumerate(sources) if index not in stored_digests]
        extracted = self._extract_per_image(unstored_sources, with_boxes)
        for start in range(0, len(sources), chunk_size):
            segments: list[Regions] = []
            chunk = range(len(sources))[start : start + chunk_size]
            for is_stored, group in groupby(chunk, stored_digests.__contains__):
                indices = list(group)
                if is_stored:
                    segments.append(store.read_regions([stored_digests[index] for index in indices]))
                else:
                    segments += islice(extracted, len(indices))
            if not with_boxes:
                segments = [segment.select_whole_image(max(self.checkpoint.widths)) for segment in segments]
            yield segments[0].concatenate(segments).to(self.device)

    def _extract_per_image(self, sources: Sequence[ImageSource], with_boxes: bool) -> Iterator[Regions]:
        """Run the extractor on `sources`, and yield each image's regions as a batch of one."""
        fixed_boxes = None if with_boxes or self.extractor.precomputed else torch.empty(len(sources), 0, 4)
        extracted_count = 0
        try:
            with tqdm(total=len(sources), desc="Reading", unit="image", delay=5, leave=False, disable=None) as bar:
                for regions in self.extractor.extract_batches(sources, fixed_boxes):
                    yield from regions.split(1)
                    extracted_count += len(regions.mask)
                    bar.update(len(regions.mask))
        except BadImageError as error:
            raise build_bad_images_error(sources[extracted_count:], _BAD_IMAGE_HINT) from error

    def _extract_with_pixel_boxes(self, image: ImageInput) -> tuple[Regions, list[Box]]:
        source = convert_to_source(image)
        (regions,) = self.extract_regions([source])
        return regions, to_pixel_boxes(regions.boxes[0], read_image_size(source))

    def _build_decoder(self, rerank: str | Mapping[str, Any] | None, decode: Mapping[str, Any]) -> CaptionDecoder:
        """Return the run's decoder, with the `rerank` and `decode` overrides of `n_best` applied."""
        saved_decode = self.checkpoint.settings.decode
        saved_options = saved_decode.to_dict() if decode.get("kind") in (None, saved_decode.kind) else {}
        rerank = {"kind": rerank} if isinstance(rerank, str) else rerank or None
        decoder = self.checkpoint.build_decoder(self.model, {**saved_options, **decode}, rerank, self.trust_code)
        if decoder is None:
            raise UserError("This run was trained with generator=none, so it cannot caption. Use another run.")
        return decoder

    @cached_property
    def _region_decoder(self) -> CaptionDecoder:
        if self.model.describer is None:
            raise UserError("This run cannot caption regions. Train experiment=end_to_end, or stage=region_captions.")
        return CaptionDecoder(
            decode=self.checkpoint.settings.region_decode,
            rerank={"kind": "none"},
            generator=self.model.describer,
            aligner=None,
            vocabulary=self.checkpoint.vocabulary,
            frequencies=self.checkpoint.frequencies,
            trust_code=self.trust_code,
            writes_phrases=True,
        )

    @cached_property
    def _store(self) -> FeatureStore:
        return self.extractor.store_class(self.extractor.key)


def _list_prompts(prompt: Prompt, image_count: int) -> list[str | None]:
    """Return the text that `prompt` gives each of `image_count` images."""
    if isinstance(prompt, str | None):
        return [prompt] * image_count
    texts = list(prompt) if isinstance(prompt, Iterable) else [prompt]
    if len(texts) != image_count or not all(isinstance(text, str | None) for text in texts):
        raise UserError(
            f"prompt must be text, or a list of one for each of the {image_count} images; got {prompt!r:.60}."
        )
    return texts
