"""Low-rank adapters (Hu et al., 2021), with PEFT's names and scaling: W + (alpha / rank) B A."""

from dataclasses import dataclass

from jaxrl_llm.errors import require, unknown
from jaxrl_llm.models import trees
from jaxrl_llm.types import Params

TARGETS: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
TARGETS += ("qkv_proj", "gate_up_proj", "input_linear", "output_linear")  # Of the families with fused matrices.
TARGETS += ("in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj")  # Of DeltaNet.


@dataclass(frozen=True)
class LoRA:
    """Settings for low-rank adaptation, which freezes a model's matrices W and trains a small addition to each.

        W + (alpha / rank) B A

    Example:
        >>> policy, params = jrl.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", lora=jrl.models.LoRA(rank=8))
        >>> trained, frozen = policy.split(params)

    References:
        Hu et al. 2021, [LoRA](https://arxiv.org/abs/2106.09685)
    """

    rank: int = 16
    """The inner size of the two matrices B and A."""
    alpha: float = 32.0
    """Scales the addition, by alpha / rank."""
    targets: tuple[str, ...] = ()
    """The projections to adapt; by default all of attention and of dense MLPs. Routed experts are never adapted."""

    def __post_init__(self) -> None:
        require(self.rank >= 1, f"lora.rank must be at least 1, but it is {self.rank}.")
        require(self.alpha > 0, f"lora.alpha must be above 0, but it is {self.alpha}.")
        object.__setattr__(self, "targets", tuple(self.targets))
        for target in self.targets:
            require(
                target not in ("lm_head", "embed_tokens"),
                f"LoRA cannot adapt {target}: with tied embeddings it could not be merged. Remove it from the targets.",
            )
            if target not in TARGETS:
                raise unknown("LoRA target", target, TARGETS)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapts(self, name: str) -> bool:
        return name in (self.targets or TARGETS)


def is_adapter(keys: trees.Keys) -> bool:
    return "lora_A" in keys or "lora_B" in keys


def adapted(weights: Params) -> list[str]:
    """The names of the projections that have an adapter."""
    return sorted({keys[-3] for keys in trees.flatten(weights) if is_adapter(keys)})


def factors(keys: trees.Keys) -> tuple[trees.Keys, trees.Keys]:
    """Where B and A of the matrix at `keys` would be."""
    return (*keys[:-1], "lora_B", "weight"), (*keys[:-1], "lora_A", "weight")
