"""A decoder layer's feed-forward block: a gated MLP, or a mixture of them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jaxrl_llm import kernels
from jaxrl_llm.models.config import DecoderConfig
from jaxrl_llm.models.kinds import Mixture, MLPKind, SigmoidRouter
from jaxrl_llm.models.lora import LoRA
from jaxrl_llm.models.modules import Linear, Matrix, adapter_for, placeholder
from jaxrl_llm.models.network import Pass

_ACTIVATIONS = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, kind: MLPKind, lora: LoRA | None) -> None:
        outputs = 2 * kind.width // len(kind.inputs)
        for name in kind.inputs:
            setattr(self, name, Linear(outputs, config.width, ("mlp", "embed"), kind.bias, adapter_for(lora, name)))
        down = Linear(config.width, kind.width, ("embed", "mlp"), kind.bias, adapter_for(lora, kind.output))
        setattr(self, kind.output, down)
        self.kind = kind
        self.activation = config.trunk.activation

    def __call__(self, x: Array, context: Pass) -> tuple[Array, Array | None]:
        projected = [getattr(self, name)(x).astype(jnp.float32) for name in self.kind.inputs]
        gate, up = projected if len(projected) == 2 else jnp.split(projected[0], 2, axis=-1)
        hidden = context.lay_out(_ACTIVATIONS[self.activation](gate) * up, "mlp")
        return getattr(self, self.kind.output)(hidden), None


class Router(nnx.Module):
    def __init__(self, width: int, mixture: Mixture) -> None:
        self.weight = placeholder((mixture.experts, width), None, "embed")
        if mixture.sigmoid:
            self.e_score_correction_bias = placeholder((mixture.experts,), trained=False)
        self.mixture = mixture

    def __call__(self, x: Array, context: Pass) -> tuple[Float[Array, "R L k"], Int[Array, "R L k"]]:
        """The shares of the experts that each token goes to, and their numbers."""
        mixture = self.mixture
        weight = context.kernels.layout.constrain(self.weight[...])  # Or XLA would gather the tokens instead.
        logits = context.lay_out(kernels.project(x, weight))
        if mixture.sigmoid:
            scores = jax.nn.sigmoid(logits)
            biased = jax.lax.stop_gradient(scores + self.e_score_correction_bias[...])
            _, chosen = jax.lax.top_k(_in_open_groups(biased, mixture.sigmoid), mixture.chosen)
            shares = jnp.take_along_axis(scores, chosen, axis=-1) + 1e-20  # Sigmoids can all round to 0.
        else:
            shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), mixture.chosen)
        if mixture.normalise:
            shares /= shares.sum(axis=-1, keepdims=True)
        return shares * mixture.scale, chosen


def _in_open_groups(scores: Float[Array, "R L E"], router: SigmoidRouter) -> Float[Array, "R L E"]:
    """The scores, with -inf for the experts outside the best groups."""
    if router.open_groups == router.groups:
        return scores
    grouped = scores.reshape(*scores.shape[:2], router.groups, -1)
    _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=-1), router.open_groups)
    is_open = (best[..., None] == jnp.arange(router.groups)).any(axis=-2)
    return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)


class Experts(nnx.Module):
    """Checkpoints have a matrix for each expert; here they are stacked."""

    def __init__(self, width: int, mixture: Mixture) -> None:
        count, inner, use = mixture.experts, mixture.width, mixture.chosen / mixture.experts
        self.gate_proj = Matrix((count, inner, width), "experts", "mlp", "embed", use=use)
        self.up_proj = Matrix((count, inner, width), "experts", "mlp", "embed", use=use)
        self.down_proj = Matrix((count, width, inner), "experts", "embed", "mlp", use=use)


class SparseMLP(nnx.Module):
    def __init__(self, config: DecoderConfig, mixture: Mixture, lora: LoRA | None) -> None:
        self.gate = Router(config.width, mixture)
        self.experts = Experts(config.width, mixture)
        if mixture.shared:
            setattr(self, mixture.shared_name, MLP(config, mixture.shared, lora))
        if mixture.shared_gate:
            self.shared_expert_gate = Matrix((1, config.width))
        self.mixture = mixture
        self.activation = config.trunk.activation

    def __call__(self, x: Array, context: Pass) -> tuple[Array, Array | None]:
        """Also returns a hash of each token's set of experts, which is exact in float32."""
        mixture, experts = self.mixture, self.experts
        shares, chosen = self.gate(x, context)
        weights = experts.gate_proj.weight[...], experts.up_proj.weight[...], experts.down_proj.weight[...]
        with jax.named_scope("experts"):
            y = context.kernels.mix_experts(x, chosen, shares, weights, _ACTIVATIONS[self.activation])
        if mixture.shared:
            shared, _ = getattr(self, mixture.shared_name)(x, context)
            if mixture.shared_gate:
                shared *= jax.nn.sigmoid(kernels.project(x, self.shared_expert_gate.weight[...]))
            y += shared
        codes = np.random.RandomState(0).randint(2**24 // mixture.chosen, size=mixture.experts)
        return y, jnp.asarray(codes, jnp.float32)[chosen].sum(axis=-1)
