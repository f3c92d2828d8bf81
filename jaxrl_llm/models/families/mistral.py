"""Mistral: Llama with a window in every layer. In Ministral 3, queries also grow with their position."""

from jaxrl_llm.models.families.base import Family, Settings, attention, mlp
from jaxrl_llm.models.kinds import LayerKind, QueryGrowth

_FIXED = dict(attention_bias=False, mlp_bias=False, layer_types=None)


def layer(settings: Settings, number: int) -> LayerKind:
    return LayerKind(attention(settings, number, slides=True), mlp(settings))


def ministral_layer(settings: Settings, number: int) -> LayerKind:
    rope = settings.ropes["full_attention"]
    rate = rope.get("llama_4_scaling_beta")
    growth = QueryGrowth(rate, rope["original_max_position_embeddings"]) if rate else None
    return LayerKind(attention(settings, number, slides=True, growth=growth), mlp(settings))


MISTRAL = Family(
    "MistralForCausalLM",
    dict(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096),
    layer,
    fixed=_FIXED,
)
MINISTRAL_3 = Family(
    "Ministral3ForCausalLM",
    dict(
        max_position_embeddings=262144,
        num_key_value_heads=8,
        head_dim=128,
        rms_norm_eps=1e-5,
        sliding_window=None,
        rope_theta=1e6,
        rope_parameters=dict(
            rope_type="yarn",
            factor=16.0,
            original_max_position_embeddings=16384,
            mscale=1.0,
            mscale_all_dim=1.0,
            llama_4_scaling_beta=0.1,
        ),
    ),
    ministral_layer,
    fixed=_FIXED,
)
