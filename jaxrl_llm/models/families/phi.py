"""Phi-3 and Phi-4: Llama with fused matrices, and often partial RoPE and LongRoPE."""

from jaxrl_llm.errors import require
from jaxrl_llm.models.families.base import Family, Settings, attention, mlp
from jaxrl_llm.models.kinds import LayerKind


def layer(settings: Settings, number: int) -> LayerKind:
    kind = settings.ropes["full_attention"]["rope_type"]
    require(
        kind in ("default", "longrope"),
        f"The model '{settings.source}' calls LongRoPE by the old name '{kind}'. Write 'longrope' in its config.json.",
    )
    mixer = attention(settings, number, slides=True, fused=True)
    return LayerKind(mixer, mlp(settings, inputs=("gate_up_proj",)))


PHI_3 = Family(
    "Phi3ForCausalLM",
    dict(
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        sliding_window=None,
        partial_rotary_factor=1.0,
    ),
    layer,
    fixed=dict(attention_bias=False, mlp_bias=False, layer_types=None),
)
