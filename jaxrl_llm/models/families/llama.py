"""Llama 2 and 3, and SmolLM2."""

from jaxrl_llm.models.families.base import Family, Settings, attention, mlp
from jaxrl_llm.models.kinds import LayerKind


def layer(settings: Settings, number: int) -> LayerKind:
    return LayerKind(attention(settings, number), mlp(settings))


LLAMA = Family("LlamaForCausalLM", dict(max_position_embeddings=2048), layer, fixed=dict(layer_types=None))
