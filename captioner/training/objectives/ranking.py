"""The image-sentence ranking loss of the aligner."""

from torch import Tensor

from captioner.alignment.aligner import EncodedImages
from captioner.data.batching import EncodedSplit
from captioner.model.model import Model
from captioner.nn.cuda_graphs import CapturedLoss, can_capture
from captioner.registry import register
from captioner.training.objectives import Objective, Step
from captioner.training.objectives.padded_losses import compute_ranking_loss, pad_length


@register("objective", "ranking")
class RankingObjective(Objective):
    """The aligner's ranking loss. Each rank scores its own sentences against the images of all ranks."""

    needs = "aligner"

    def prepare(self, model: Model, data: EncodedSplit) -> None:
        assert model.aligner is not None
        self.data, self.captured_loss = data, CapturedLoss(model.aligner, compute_ranking_loss)

    def forward(self, model: Model, step: Step) -> Tensor:
        aligner, distributed = model.aligner, step.distributed
        assert aligner is not None
        if step.use_cuda_graphs and distributed.world_size == 1 and can_capture(aligner, step.regions.features):
            return self.captured_loss(*step.regions, pad_length(step.captions.tokens), step.captions.owner)
        vectors, mask = aligner.encode_images(step.regions)
        images = EncodedImages(distributed.all_gather_rows(vectors), distributed.all_gather_rows(mask.int()).bool())
        scores = aligner(images, aligner.encode_sentences(step.captions.tokens, self.data.get_words(step.images)))
        owner = step.captions.owner + sum(distributed.all_gather_counts(len(mask))[: distributed.rank])
        return aligner.loss(distributed.all_gather_rows(scores), distributed.all_gather_rows(owner))
