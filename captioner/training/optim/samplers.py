"""The posterior samplers of `captioner.bayes`, as options of the `optimizer` config group."""

from typing import Any, NamedTuple

from captioner.bayes.fisher import SGFS
from captioner.bayes.hamiltonian import SGHMC
from captioner.bayes.langevin import PSGLD, SGLD
from captioner.bayes.sampler import Sampler
from captioner.registry import register

ParameterGroups = list[dict[str, Any]]


class SamplerContext(NamedTuple):
    """What a sampler needs from the run. An optimizer factory with a `chain` parameter is a sampler, and receives this.

    The data is counted in tokens, because the caption loss is a mean over tokens.
    """

    token_count: float = 1  # of the training captions
    batch_token_count: float = 1  # the mean over optimizer steps, summed over all ranks
    burn_in_steps: int = 0
    seed: int = 0

    def build_arguments(
        self, groups: ParameterGroups, lr: float, temperature: float, prior_std: float, bias_prior_std: float
    ) -> dict[str, Any]:
        """Return the arguments that all samplers take. The `groups` without weight decay get `bias_prior_std`."""
        params = [group | {"prior_std": bias_prior_std} if "weight_decay" in group else group for group in groups]
        return {
            "params": params,
            "lr": lr,
            "temperature": temperature,
            "prior_std": prior_std,
            "examples": self.token_count,
            "seed": self.seed,
        }


@register("optimizer", "sgld")
def build_sgld(
    groups: ParameterGroups,
    chain: SamplerContext,
    lr: float,
    temperature: float,
    prior_std: float,
    bias_prior_std: float,
) -> Sampler:
    return SGLD(**chain.build_arguments(groups, lr, temperature, prior_std, bias_prior_std))


@register("optimizer", "psgld")
def build_psgld(
    groups: ParameterGroups,
    chain: SamplerContext,
    lr: float,
    temperature: float,
    prior_std: float,
    bias_prior_std: float,
    decay: float,
    damping: float,
    freeze: bool,
) -> Sampler:
    arguments = chain.build_arguments(groups, lr, temperature, prior_std, bias_prior_std)
    return PSGLD(burn_in=chain.burn_in_steps if freeze else None, decay=decay, damping=damping, **arguments)


@register("optimizer", "sghmc")
def build_sghmc(
    groups: ParameterGroups,
    chain: SamplerContext,
    lr: float,
    temperature: float,
    prior_std: float,
    bias_prior_std: float,
    friction: float,
) -> Sampler:
    arguments = chain.build_arguments(groups, lr, temperature, prior_std, bias_prior_std)
    return SGHMC(friction=friction, **arguments)


@register("optimizer", "sgfs")
def build_sgfs(
    groups: ParameterGroups,
    chain: SamplerContext,
    lr: float,
    temperature: float,
    prior_std: float,
    bias_prior_std: float,
    decay: float,
) -> Sampler:
    arguments = chain.build_arguments(groups, lr, temperature, prior_std, bias_prior_std)
    return SGFS(batch=chain.batch_token_count, burn_in=chain.burn_in_steps, decay=decay, **arguments)
