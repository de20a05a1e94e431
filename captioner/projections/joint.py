"""A projection of the joint layer of a Boltzmann machine."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional

from captioner.errors import UserError
from captioner.projections.linear import ProjectionLayer, RegionProjection
from captioner.registry import register
from captioner.structures import FeatureWidths, Regions

if TYPE_CHECKING:
    from captioner.boltzmann.base import BoltzmannMachine


@register("projection", "joint")
class JointProjection(RegionProjection):
    """v_0 = W layer_norm(j) + b, where j is the joint layer of the frozen `boltzmann_machine`, given only the image.

    Boxes keep their linear projection. Layer normalization replaces statistics over images, because `fit` runs before
    `init_from` has loaded the machine's weights.
    """

    is_capturable = False  # the machine reads its training stage from the device

    def __init__(self, boltzmann_machine: "BoltzmannMachine | None", widths: FeatureWidths, **options: Any) -> None:
        if boltzmann_machine is None:
            raise UserError(
                "projection=joint requires a trained Boltzmann machine. Pass experiment=dbm_captions init_from=RUN."
            )
        super().__init__(widths._replace(whole=boltzmann_machine.joint_width), **options)
        self.boltzmann_machine = boltzmann_machine.requires_grad_(False)

    def get_layer_inputs(self, sample: Regions) -> list[tuple[ProjectionLayer, Tensor]]:
        return super().get_layer_inputs(sample)[1:]

    def whole(self, regions: Regions) -> Tensor:
        joint_means = self.boltzmann_machine.infer_joint_layer(regions)
        return self.image_layer(functional.layer_norm(joint_means, joint_means.shape[1:]))
