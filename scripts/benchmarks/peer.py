"""ImageCaptioning.pytorch's side, imported from the checkout that `--captioning` names."""

import itertools
import pickle
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.context import DEVICE, BenchmarkContext, time_call
from benchmarks.datasets import CAPTIONS_PER_IMAGE, prepare_main_dataset
from benchmarks.runs import COMMON_OVERRIDES, WIDTH
from captioner.config.composition import compose
from captioner.data.batching import EncodedSplit
from captioner.inference.matching import IMAGE_CHUNK_SIZE
from captioner.runtime.devices import get_fast_dtype
from captioner.text.vocabulary import END
from captioner.training.batch_schedule import BatchSchedule

PEER_MAX_LENGTH = 16
_MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "LSTM": {"caption_model": "newfc"},
    "Up-Down": {"caption_model": "updown"},
    "transformer": {
        "caption_model": "transformer",
        "cached_transformer": True,
        "N_enc": 0,
        "N_dec": 3,
        "d_ff": 4 * WIDTH,
    },
}


class Peer:
    """The peer's own model, loss, reward, optimizer and search, stepped as its tools/train.py steps them.

    That script needs a GPU. Batches are built before the clock starts, so data loading costs the peer nothing.
    """

    def __init__(self, context: BenchmarkContext, model_name: str) -> None:
        from captioning import models
        from captioning.modules.loss_wrapper import LossWrapper
        from captioning.utils import misc, opts

        self.context, (self.train, self.val) = context, prepare_main_dataset(context).splits
        with mock.patch("sys.argv", ["train"]):
            self.options = options = opts.parse_opt()
        feature_width = self.train.store.widths.whole
        vars(options).update(_MODEL_OPTIONS[model_name], fc_feat_size=feature_width, att_feat_size=feature_width)
        vars(options).update(learning_rate=5e-4, structure_loss_type="new_self_critical")
        vars(options).update(train_sample_n=CAPTIONS_PER_IMAGE, seq_length=PEER_MAX_LENGTH)
        options.vocab = {str(index): word for index, word in enumerate(["UNK", *self.train.vocabulary.words], start=1)}
        options.vocab_size, options.unk_idx = len(options.vocab), 1
        torch.manual_seed(0)
        self.model = models.setup(options).to(DEVICE)
        self.loss = LossWrapper(self.model, options)
        self.optimizer = misc.build_optimizer(self.model.parameters(), options)
        config = compose("train", [*COMMON_OVERRIDES.split(), "trainer.max_epochs=1000"])
        self._index_batches = BatchSchedule(len(self.train), config).iterate_batches(0)

    def time_training_step(self, step_count: int, precision: str, is_self_critical: bool = False) -> float:
        """Return the mean seconds of `step_count` training steps."""
        batches = [self._build_batch(indices) for indices in itertools.islice(self._index_batches, step_count)]
        self.model.train()
        return sum(time_call(self._run_step, batch, precision, is_self_critical) for batch in batches) / step_count

    @torch.no_grad()
    def generate_captions(self, batches: Sequence[tuple[Tensor, Tensor]], beam_size: int) -> list[str]:
        self.model.eval()
        search = partial(self.model, att_masks=None, opt={"beam_size": beam_size, "sample_n": 1}, mode="sample")
        rows = [row for batch in batches for row in search(*(tensor.to(DEVICE) for tensor in batch))[0].tolist()]
        return [" ".join(self.options.vocab[str(token)] for token in row if token) for row in rows]

    def build_validation_batches(self, image_count: int) -> list[tuple[Tensor, Tensor]]:
        return [_read_features(self.val, chunk) for chunk in itertools.batched(range(image_count), IMAGE_CHUNK_SIZE)]

    def prepare_reward(self) -> None:
        """Count the document frequencies that the peer's CIDEr-D reads from a file."""
        from captioning.utils import rewards

        frequencies: Counter[tuple[str, ...]] = Counter()
        for captions in self._encode_captions(range(len(self.train))).numpy():
            sentences = [rewards.array_to_str(tokens).split() for tokens in captions]
            frequencies.update(
                {tuple(s[i : i + n]) for s in sentences for n in range(1, 5) for i in range(len(s) - n + 1)}
            )
        content = {"document_frequency": defaultdict(float, frequencies), "ref_len": len(self.train)}
        (self.context.scratch_directory / "ngrams.p").write_bytes(pickle.dumps(content))
        rewards.init_scorer(str(self.context.scratch_directory / "ngrams"))

    def _encode_captions(self, image_indices: Sequence[int]) -> Tensor:
        """Return tokens [B, 5, 16] in the peer's ids, where 0 ends a caption. It truncates captions to 16 words."""
        tokens = (self.train.get_captions(image_indices).tokens - END).clamp(min=0)
        tokens = torch.nn.functional.pad(tokens, (0, PEER_MAX_LENGTH - tokens.shape[1]))
        return tokens.unflatten(0, (-1, CAPTIONS_PER_IMAGE))

    def _build_batch(self, image_indices: Sequence[int]) -> tuple[Any, ...]:
        labels = torch.nn.functional.pad(self._encode_captions(image_indices), (1, 1))
        masks = torch.arange(labels.shape[-1]) < (labels > 0).sum(-1, keepdim=True) + 2
        return *_read_features(self.train, image_indices), labels, masks.float(), list(labels[..., 1:-1].numpy())

    def _run_step(self, batch: tuple[Any, ...], precision: str, is_self_critical: bool) -> None:
        *tensors, references = batch
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16"):
            inputs = (*(tensor.to(DEVICE) for tensor in tensors), None, references, torch.arange(len(references)))
            loss = self.loss(*inputs, False, is_self_critical, False)["loss"].mean()
        loss.backward()
        torch.nn.utils.clip_grad_value_(self.model.parameters(), self.options.grad_clip_value)
        self.optimizer.step()
        loss.item()


@cache
def get_warm_peer(context: BenchmarkContext, model_name: str) -> Peer:
    """Return the peer after a few steps, which warm it up and teach it to end a caption."""
    peer = Peer(context, model_name)
    peer.time_training_step(30, "bf16" if get_fast_dtype(DEVICE) == torch.bfloat16 else "fp32")
    return peer


def _read_features(split: EncodedSplit, image_indices: Sequence[int]) -> tuple[Tensor, Tensor]:
    features = split.read_regions(image_indices).features.float()
    return features[:, 0].contiguous(), features[:, 1:].contiguous()
