"""Qwen2 has biases on queries, keys and values. Qwen3 norms queries and keys, and may have experts."""

from jaxrl_llm.models.families.base import Family, Settings, attention, mlp
from jaxrl_llm.models.kinds import LayerKind, Mixture

_DEFAULTS = dict(max_position_embeddings=32768, use_sliding_window=False, sliding_window=4096, max_window_layers=28)


def _slides(settings: Settings, number: int) -> bool:
    return bool(settings["use_sliding_window"]) and number >= settings["max_window_layers"]


def qwen2_layer(settings: Settings, number: int) -> LayerKind:
    mixer = attention(settings, number, _slides(settings, number), bias=True, output_bias=False)
    return LayerKind(mixer, mlp(settings, bias=False))


def qwen3_layer(settings: Settings, number: int) -> LayerKind:
    mixer = attention(settings, number, _slides(settings, number), norm="each_head")
    return LayerKind(mixer, mlp(settings, bias=False))


def is_kept_dense(settings: Settings, number: int) -> bool:
    """Whether a model with experts has a plain MLP in this layer."""
    return number in (settings.get("mlp_only_layers") or ()) or (number + 1) % settings["decoder_sparse_step"] != 0


def sparse_layer(settings: Settings, number: int) -> LayerKind:
    dense = qwen3_layer(settings, number)
    experts = settings.get("num_local_experts", settings["num_experts"])
    if not experts or is_kept_dense(settings, number):
        return dense
    chosen = settings["num_experts_per_tok"]
    return LayerKind(
        dense.mixer, Mixture(experts, chosen, settings["moe_intermediate_size"], settings["norm_topk_prob"])
    )


QWEN_2 = Family("Qwen2ForCausalLM", _DEFAULTS, qwen2_layer)
QWEN_3 = Family("Qwen3ForCausalLM", dict(_DEFAULTS, head_dim=128), qwen3_layer)
QWEN_3_MOE = Family(
    "Qwen3MoeForCausalLM",
    dict(
        _DEFAULTS,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        decoder_sparse_step=1,
        norm_topk_prob=False,
    ),
    sparse_layer,
    fixed=dict(layer_types=None, max_window_layers=0),
)
