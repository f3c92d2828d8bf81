"""Attention as a decoder layer's token mixer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxrl_llm.models.config import DecoderConfig
from jaxrl_llm.models.kinds import AttentionKind
from jaxrl_llm.models.lora import LoRA
from jaxrl_llm.models.modules import Linear, RMSNorm, adapter_for
from jaxrl_llm.models.network import Pass
from jaxrl_llm.models.rope import Rotation


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig, kind: AttentionKind, lora: LoRA | None) -> None:
        def projection(name: str, outputs: int) -> Linear:
            return Linear(outputs, config.width, ("heads", "embed"), kind.bias, adapter_for(lora, name))

        queries = kind.heads * kind.head_width
        keys = kind.kv_heads * kind.head_width
        if kind.fused:
            self.qkv_proj = projection("qkv_proj", queries + 2 * keys)
        else:
            self.q_proj = projection("q_proj", 2 * queries if kind.gated else queries)
            self.k_proj = projection("k_proj", keys)
            self.v_proj = projection("v_proj", keys)
        self.o_proj = Linear(config.width, queries, ("embed", "heads"), kind.output_bias, adapter_for(lora, "o_proj"))
        if kind.norm:
            self.q_norm = RMSNorm(config, queries if kind.norm == "all_heads" else kind.head_width)
            self.k_norm = RMSNorm(config, keys if kind.norm == "all_heads" else kind.head_width)
        self.kind = kind

    def __call__(self, x: Array, context: Pass, rotate: Rotation | None, cache: Any) -> tuple[Array, Any]:
        kind = self.kind
        query, key, value = self._project(x)
        if kind.gated:
            query, gate = jnp.split(query.reshape(*x.shape[:2], kind.heads, -1), 2, axis=-1)
        if kind.norm == "all_heads":
            query, key = self.q_norm(query), self.k_norm(key)
        query, key, value = (y.reshape(*x.shape[:2], -1, kind.head_width) for y in (query, key, value))
        if kind.norm == "each_head":
            query, key = self.q_norm(query), self.k_norm(key)
        if rotate is not None:
            query, key = rotate(query), rotate(key)
        query = query.astype(jnp.float32) * kind.scale
        if kind.growth:
            periods = jnp.maximum(context.positions, 0) // kind.growth.period
            query *= 1 + kind.growth.rate * jnp.log1p(periods)[..., None, None]
        output, cache = context.attend(query, key, value, cache, kind.span)
        if kind.gated:
            output *= jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.o_proj(output.reshape(*x.shape[:2], -1)), cache

    def _project(self, x: Array) -> list[Array]:
        kind = self.kind
        if not kind.fused:
            return [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        queries = kind.heads * kind.head_width
        return jnp.split(self.qkv_proj(x), [queries, queries + kind.kv_heads * kind.head_width], axis=-1)
