"""The Flax NNX modules that all blocks of a decoder layer are made of.

Weights have the names and the (out, in) layout of Hugging Face checkpoints, so import and export neither rename nor
transpose. Matrices are multiplied in their own type, and norms are computed in float32.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm import kernels
from jaxrl_llm.models.config import DecoderConfig
from jaxrl_llm.models.lora import LoRA

SAVED_NAME = "projection"


def placeholder(shape: tuple[int, ...], *axes: str | None, use: float = 1.0, trained: bool = True) -> nnx.Param:
    """A weight with the fields of `network.Weight`. Modules are built abstractly, and values come from a checkpoint."""
    return nnx.Param(jnp.zeros(shape, jnp.float32), logical_axes=axes, use=use, trained=trained)


class Matrix(nnx.Module):
    def __init__(self, shape: tuple[int, ...], *axes: str | None, use: float = 1.0) -> None:
        self.weight = placeholder(shape, *axes, use=use)


class Linear(nnx.Module):
    def __init__(self, outputs: int, inputs: int, axes: tuple[str, str], bias: bool, lora: LoRA | None) -> None:
        self.weight = placeholder((outputs, inputs), *axes)
        self.bias = placeholder((outputs,), axes[0]) if bias else None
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


def adapter_for(lora: LoRA | None, name: str) -> LoRA | None:
    return lora if lora and lora.adapts(name) else None


def rms_norm(config: DecoderConfig, x: Array, weight: Array) -> Array:
    x = x.astype(jnp.float32)
    scale = 1 + weight if config.trunk.norms_add_one else weight
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + config.norm_eps) * scale


class RMSNorm(nnx.Module):
    def __init__(self, config: DecoderConfig, width: int) -> None:
        self.weight = placeholder((width,))
        self.config = config

    def __call__(self, x: Array) -> Array:
        return rms_norm(self.config, x, self.weight[...])
