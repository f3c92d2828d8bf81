"""What a decoder layer is made of: a token mixer and a feed-forward block, each between optional norms.

These are plain descriptions. A family fills them in from a `config.json`, and `layers` builds the modules.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxrl_llm.models.rope import Rope
from jaxrl_llm.types import Span


class QueryGrowth(NamedTuple):
    """Queries are multiplied by 1 + `rate` ln(1 + floor(position / `period`))."""

    rate: float
    period: int


@dataclass(frozen=True)
class AttentionKind:
    heads: int
    kv_heads: int
    head_width: int
    scale: float
    """What the products of queries and keys are multiplied by."""
    span: Span
    rope: Rope | None
    bias: bool = False
    """Of the projections to queries, keys and values."""
    output_bias: bool = False
    norm: Literal["each_head", "all_heads"] | None = None
    """What queries and keys are normed over."""
    fused: bool = False
    """Whether one matrix, `qkv_proj`, gives the queries, then the keys, then the values."""
    growth: QueryGrowth | None = None
    gated: bool = False
    """Whether each head's query is followed by a gate, whose sigmoid multiplies that head's output."""


@dataclass(frozen=True)
class DeltaNetKind:
    """Gated DeltaNet, a recurrent layer."""

    heads: int
    """Of queries and keys. Neighbouring value heads share one."""
    value_heads: int
    key_width: int
    value_width: int
    taps: int
    """How many tokens its convolution reads."""
    fused: bool = False
    """Whether its four projections are two matrices, whose rows are ordered by key head."""
    rope: None = None


@dataclass(frozen=True)
class MLPKind:
    """A gated MLP."""

    width: int
    bias: bool = False
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    """The names of its gate and up matrices. With one name, a single matrix has the gate's rows and then the others."""
    output: str = "down_proj"


class SigmoidRouter(NamedTuple):
    """Scores each expert by a sigmoid. A stored bias, which is not trained, counts for the choice but not the shares.

    The experts form `groups`, each ranked by its best two. Only those in the best `open_groups` can be chosen.
    """

    groups: int
    open_groups: int


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts."""

    experts: int
    chosen: int
    """How many of them each token goes to."""
    width: int
    normalise: bool
    """Whether the chosen experts' shares are scaled to add up to 1."""
    sigmoid: SigmoidRouter | None = None
    """Without one, the shares come from a softmax over all experts."""
    scale: float = 1.0
    """What the shares are multiplied by at the end."""
    shared: MLPKind | None = None
    """An MLP that every token goes to as well."""
    shared_name: str = "shared_experts"
    shared_gate: bool = False
    """Whether that MLP's result is multiplied by the sigmoid of one more projection."""


class Norms(NamedTuple):
    """The names of the norms round one block, or None where it has none."""

    before: str | None
    after: str | None = None


@dataclass(frozen=True)
class LayerKind:
    mixer: AttentionKind | DeltaNetKind
    feed_forward: MLPKind | Mixture
    mixer_norms: Norms = Norms("input_layernorm")  # noqa: RUF009
    feed_forward_norms: Norms = Norms("post_attention_layernorm")  # noqa: RUF009
    feed_forward_name: str = "mlp"
    residual_scale: float = 1.0
    """What each block's result is multiplied by before it is added to the residual stream."""

    @property
    def mixture(self) -> Mixture | None:
        return self.feed_forward if isinstance(self.feed_forward, Mixture) else None


class Trunk(NamedTuple):
    """What is the same in all layers, or lies outside them."""

    activation: str
    norms_add_one: bool = False
    """Whether a norm multiplies by 1 + its weight."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
