"""One decoder layer of any family, in Flax NNX.

Weights have the names and the (out, in) layout of Hugging Face checkpoints, so import and export neither rename nor
transpose. Matrices are multiplied in their own type; norms and RoPE are computed in float32, and the residual stream
is rounded to the compute type between layers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm import kernels
from jaxrl_llm.models.config import DecoderConfig, LayerKind, Mixture
from jaxrl_llm.models.lora import LoRA
from jaxrl_llm.models.network import Pass
from jaxrl_llm.models.rope import Rotation

SAVED_NAME = "projection"
_ACTIVATIONS = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}


class Place(NamedTuple):
    """What a layer needs besides its input."""

    context: Pass
    rotate: Rotation
    cache: Any


def _weight(shape: tuple[int, ...], *axes: str | None, use: float = 1.0) -> nnx.Param:
    """A placeholder: modules are only built abstractly, and the values come from a checkpoint."""
    return nnx.Param(jnp.zeros(shape, jnp.float32), logical_axes=axes, use=use)


class Matrix(nnx.Module):
    def __init__(self, shape: tuple[int, ...], *axes: str | None, use: float = 1.0) -> None:
        self.weight = _weight(shape, *axes, use=use)


class Linear(nnx.Module):
    def __init__(self, outputs: int, inputs: int, axes: tuple[str, str], bias: bool, lora: LoRA | None) -> None:
        self.weight = _weight((outputs, inputs), *axes)
        self.bias = _weight((outputs,), axes[0]) if bias else None
        self.lora_A = Matrix((lora.rank, inputs), None, axes[1]) if lora else None
        self.lora_B = Matrix((outputs, lora.rank), axes[0]) if lora else None
        self.scale = lora.scale if lora else 0.0

    def __call__(self, x: Array) -> Array:
        weight = self.weight.get_value()
        y = kernels.project(x, weight, narrow=self.lora_A is None and self.bias is None)
        # Not merged, even for sampling: in bfloat16 the sum would round most of a young adapter away.
        if self.lora_A is not None and self.lora_B is not None:
            y += self.scale * kernels.project(kernels.project(x, self.lora_A.weight[...]), self.lora_B.weight[...])
        return checkpoint_name((y if self.bias is None else y + self.bias[...]).astype(weight.dtype), SAVED_NAME)


def _for(lora: LoRA | None, name: str) -> LoRA | None:
    return lora if lora and lora.adapts(name) else None


def rms_norm(config: DecoderConfig, x: Array, weight: Array) -> Array:
    x = x.astype(jnp.float32)
    scale = 1 + weight if config.gemma else weight
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + config.norm_eps) * scale


class RMSNorm(nnx.Module):
    def __init__(self, config: DecoderConfig, width: int) -> None:
        self.weight = _weight((width,))
        self.config = config

    def __call__(self, x: Array) -> Array:
        return rms_norm(self.config, x, self.weight[...])


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig, kind: LayerKind, lora: LoRA | None) -> None:
        queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(size, config.width, ("heads", "embed"), config.query_key_value_bias, _for(lora, name))
            for name, size in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys))
        )
        self.o_proj = Linear(config.width, queries, ("embed", "heads"), config.output_bias, _for(lora, "o_proj"))
        self.q_norm = RMSNorm(config, config.head_width) if config.query_key_norm else None
        self.k_norm = RMSNorm(config, config.head_width) if config.query_key_norm else None
        self.config, self.span = config, kind.span

    def __call__(self, x: Array, place: Place) -> tuple[Array, Any]:
        shape = (*x.shape[:2], -1, self.config.head_width)
        query, key, value = (linear(x).reshape(shape) for linear in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = place.rotate(query) * self.config.query_scale, place.rotate(key)
        output, cache = place.context.attend(query, key, value, place.cache, self.span)
        return self.o_proj(output.reshape(shape[:3])), cache


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, lora: LoRA | None) -> None:
        inner, outer, bias = config.mlp_width, config.width, config.mlp_bias
        self.gate_proj = Linear(inner, outer, ("mlp", "embed"), bias, _for(lora, "gate_proj"))
        self.up_proj = Linear(inner, outer, ("mlp", "embed"), bias, _for(lora, "up_proj"))
        self.down_proj = Linear(outer, inner, ("embed", "mlp"), bias, _for(lora, "down_proj"))
        self.activation = config.activation

    def __call__(self, x: Array, context: Pass) -> tuple[Array, Array | None]:
        gate, up = self.gate_proj(x).astype(jnp.float32), self.up_proj(x).astype(jnp.float32)
        return self.down_proj(context.lay_out(_ACTIVATIONS[self.activation](gate) * up, "mlp")), None


class Experts(nnx.Module):
    """Checkpoints have a matrix for each expert; here they are stacked."""

    def __init__(self, width: int, mixture: Mixture) -> None:
        count, inner, use = mixture.experts, mixture.width, mixture.chosen / mixture.experts
        self.gate_proj = Matrix((count, inner, width), "experts", "mlp", "embed", use=use)
        self.up_proj = Matrix((count, inner, width), "experts", "mlp", "embed", use=use)
        self.down_proj = Matrix((count, width, inner), "experts", "embed", "mlp", use=use)


class SparseMLP(nnx.Module):
    def __init__(self, config: DecoderConfig, mixture: Mixture) -> None:
        self.gate = Matrix((mixture.experts, config.width), None, "embed")
        self.experts = Experts(config.width, mixture)
        self.mixture, self.activation = mixture, config.activation

    def __call__(self, x: Array, context: Pass) -> tuple[Array, Array | None]:
        """Also returns a hash of each token's set of experts, which is exact in float32."""
        mixture, experts = self.mixture, self.experts
        router = context.kernels.layout.constrain(self.gate.weight[...])  # Or XLA would gather the tokens instead.
        scores = context.lay_out(kernels.project(x, router))
        shares, chosen = jax.lax.top_k(jax.nn.softmax(scores), mixture.chosen)
        if mixture.normalise:
            shares /= shares.sum(axis=-1, keepdims=True)
        weights = experts.gate_proj.weight[...], experts.up_proj.weight[...], experts.down_proj.weight[...]
        with jax.named_scope("experts"):
            y = context.kernels.mix_experts(x, chosen, shares, weights, _ACTIVATIONS[self.activation])
        codes = np.random.RandomState(0).randint(2**24 // mixture.chosen, size=mixture.experts)
        return y, jnp.asarray(codes, jnp.float32)[chosen].sum(axis=-1)


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, kind: LayerKind, lora: LoRA | None) -> None:
        self.input_layernorm = RMSNorm(config, config.width)
        self.self_attn = Attention(config, kind, lora)
        # Gemma applies this to attention's output; in all other families it is the MLP's input norm.
        self.post_attention_layernorm = RMSNorm(config, config.width)
        self.pre_feedforward_layernorm = RMSNorm(config, config.width) if config.gemma else None
        self.mlp = SparseMLP(config, kind.mixture) if kind.mixture else MLP(config, lora)
        self.post_feedforward_layernorm = RMSNorm(config, config.width) if config.gemma else None

    def __call__(self, x: Array, place: Place) -> tuple[Array, Any, Array | None]:
        context, before, after = place.context, self.pre_feedforward_layernorm, self.post_feedforward_layernorm
        attended, cache = self.self_attn(self.input_layernorm(x), place)
        x = context.lay_out(
            x.astype(jnp.float32) + (attended if before is None else self.post_attention_layernorm(attended))
        )
        y, routes = self.mlp((self.post_attention_layernorm if before is None else before)(x), context)
        return context.lay_out(x + (y if after is None else after(y))).astype(context.activation_dtype), cache, routes
