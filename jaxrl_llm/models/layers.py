"""One decoder layer of any family, in Flax NNX. The residual stream is rounded to the compute type between layers."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxrl_llm.models.attention import Attention
from jaxrl_llm.models.config import DecoderConfig
from jaxrl_llm.models.delta_net import DeltaNet
from jaxrl_llm.models.feed_forward import MLP, SparseMLP
from jaxrl_llm.models.kinds import DeltaNetKind, LayerKind, Mixture
from jaxrl_llm.models.lora import LoRA
from jaxrl_llm.models.modules import RMSNorm
from jaxrl_llm.models.network import Pass
from jaxrl_llm.models.rope import Rotation


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, kind: LayerKind, lora: LoRA | None) -> None:
        if isinstance(kind.mixer, DeltaNetKind):
            self.linear_attn = DeltaNet(config, kind.mixer, lora)
        else:
            self.self_attn = Attention(config, kind.mixer, lora)
        if isinstance(kind.feed_forward, Mixture):
            setattr(self, kind.feed_forward_name, SparseMLP(config, kind.feed_forward, lora))
        else:
            setattr(self, kind.feed_forward_name, MLP(config, kind.feed_forward, lora))
        for name in filter(None, (*kind.mixer_norms, *kind.feed_forward_norms)):
            setattr(self, name, RMSNorm(config, config.width))
        self.kind = kind

    def __call__(self, x: Array, context: Pass, rotate: Rotation | None, cache: Any) -> tuple[Array, Any, Array | None]:
        """Returns the new residual stream, the cache, and with experts a hash of those that each token went to."""
        kind = self.kind
        mixer: Any = self.linear_attn if isinstance(kind.mixer, DeltaNetKind) else self.self_attn
        mixed, cache = mixer(self._normed(x, kind.mixer_norms.before), context, rotate, cache)
        x = context.lay_out(self._added(x, self._normed(mixed, kind.mixer_norms.after)))
        y, routes = getattr(self, kind.feed_forward_name)(self._normed(x, kind.feed_forward_norms.before), context)
        x = context.lay_out(self._added(x, self._normed(y, kind.feed_forward_norms.after)))
        return x.astype(context.activation_dtype), cache, routes

    def _normed(self, x: Array, norm: str | None) -> Array:
        return x if norm is None else getattr(self, norm)(x)

    def _added(self, x: Array, result: Array) -> Array:
        scale = self.kind.residual_scale
        return x.astype(jnp.float32) + (result if scale == 1 else scale * result.astype(jnp.float32))
