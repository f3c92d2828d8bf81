"""Gemma 2 and 3: norms on both sides of each block, which multiply by 1 + weight, and embeddings that are scaled up."""

from dataclasses import replace

from jaxrl_llm.models.families.base import Family, Settings, attention, mlp
from jaxrl_llm.models.kinds import AttentionKind, LayerKind, Norms, Trunk
from jaxrl_llm.types import Span

_DEFAULTS = dict(
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    tie_word_embeddings=True,
    query_pre_attn_scalar=256,
    sliding_window=4096,
)


def _layer(settings: Settings, mixer: AttentionKind) -> LayerKind:
    return LayerKind(
        replace(mixer, scale=settings["query_pre_attn_scalar"] ** -0.5),
        mlp(settings, bias=False),
        Norms("input_layernorm", "post_attention_layernorm"),
        Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )


def gemma2_layer(settings: Settings, number: int) -> LayerKind:
    mixer = attention(settings, number, slides=number % 2 == 0)
    return _layer(settings, replace(mixer, span=Span(mixer.span.window, settings["attn_logit_softcapping"])))


def gemma3_layer(settings: Settings, number: int) -> LayerKind:
    slides = (number + 1) % settings["sliding_window_pattern"] != 0
    return _layer(settings, attention(settings, number, slides, norm="each_head"))


def trunk(settings: Settings) -> Trunk:
    return Trunk(
        settings["hidden_activation"],
        norms_add_one=True,
        embedding_scale=settings["hidden_size"] ** 0.5,
        logit_softcap=settings.get("final_logit_softcapping"),
    )


GEMMA_2 = Family(
    "Gemma2ForCausalLM",
    dict(_DEFAULTS, max_position_embeddings=8192, attn_logit_softcapping=50.0, final_logit_softcapping=30.0),
    gemma2_layer,
    trunk,
)
GEMMA_3 = Family(
    "Gemma3ForCausalLM",
    dict(
        _DEFAULTS,
        vocab_size=262208,
        max_position_embeddings=131072,
        sliding_window_pattern=6,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
    ),
    gemma3_layer,
    trunk,
    rope_by_layer_type=True,
    classifier_name="Gemma3TextForSequenceClassification",
)
