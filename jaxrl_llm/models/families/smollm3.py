"""SmolLM3: Llama, but some layers have no RoPE."""

from dataclasses import replace

from jaxrl_llm.models.families.base import Family, Settings, attention, mlp
from jaxrl_llm.models.kinds import LayerKind


def layer(settings: Settings, number: int) -> LayerKind:
    listed = settings.get("no_rope_layers")  # Against its name, 1 means that the layer has RoPE.
    has_rope = listed[number] if listed else (number + 1) % settings["no_rope_layer_interval"]
    mixer = attention(settings, number, slides=settings["use_sliding_window"] and not has_rope)
    return LayerKind(mixer if has_rope else replace(mixer, rope=None), mlp(settings))


SMOLLM_3 = Family(
    "SmolLM3ForCausalLM",
    dict(
        max_position_embeddings=32768,
        num_key_value_heads=4,
        tie_word_embeddings=True,
        rope_theta=2e6,
        no_rope_layer_interval=4,
        use_sliding_window=False,
        sliding_window=None,
    ),
    layer,
)
