"""OLMo 2 and 3: norms after the blocks only, and over all heads' queries and keys. OLMo 3 adds sliding windows."""

from jaxrl_llm.models.families.base import Family, Settings, attention, mlp
from jaxrl_llm.models.kinds import LayerKind, Norms

_DEFAULTS = dict(max_position_embeddings=2048, rms_norm_eps=1e-5)


def layer(settings: Settings, number: int, slides: bool = False) -> LayerKind:
    return LayerKind(
        attention(settings, number, slides, norm="all_heads"),
        mlp(settings, bias=False),
        Norms(None, "post_attention_layernorm"),
        Norms(None, "post_feedforward_layernorm"),
    )


def olmo3_layer(settings: Settings, number: int) -> LayerKind:
    return layer(settings, number, slides=(number + 1) % 4 != 0)


OLMO_2 = Family("Olmo2ForCausalLM", _DEFAULTS, layer, fixed=dict(layer_types=None))
OLMO_3 = Family(
    "Olmo3ForCausalLM", dict(_DEFAULTS, sliding_window=4096, rope_theta=5e5), olmo3_layer, rope_by_layer_type=True
)
