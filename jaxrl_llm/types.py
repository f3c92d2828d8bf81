"""The pytrees that flow through a step.

    Prompts [B,P] -sample-> Rollout [B,G,T] -reward-> Score [B,G] -advantage-> Batch -update-> TrainState

Axis letters, the same everywhere: B prompts, G responses to a prompt, P prompt tokens, T response tokens,
R packed rows, L tokens in a row, D model width, V vocabulary, K key/value heads, Q query heads to a key head,
H head width, S stored responses to a prompt, N image tokens.
Padding is always on the right and is known from lengths, never from a token's id.
"""

import codecs
import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, UInt8

from jaxrl_llm import extras as keys
from jaxrl_llm import transcribing
from jaxrl_llm.errors import UserError, unknown

Params: TypeAlias = Any
"""A pytree of weights."""

Metrics: TypeAlias = dict[str, Array]
"""Scalars by name."""


class Stop(enum.IntEnum):
    """Why a response ended."""

    ABSENT = 0
    """It was never sampled: a padding prompt, or a gap in a ragged group."""
    FINISHED = 1
    """The policy wrote a stop token, which is the response's last token; or the environment ended the episode."""
    TOKEN_LIMIT = 2
    """It was cut off."""
    TURN_LIMIT = 3
    TIME_LIMIT = 4
    """The environment took too long to reply."""


def turns_of(written: Bool[Array, "B G T"]) -> Int[Array, "B G T"]:
    """Each token's turn, from 0: a run of the policy's tokens with the observation after it. Takes NumPy arrays too."""
    opens = written & ((written.cumsum(axis=-1) == 1) | ~written.__array_namespace__().roll(written, 1, axis=-1))
    return (opens.cumsum(axis=-1, dtype="int32") - 1).clip(min=0)


class Origin(enum.IntEnum):
    """Where a response came from."""

    POLICY = 0
    GREEDY = 1
    """From the policy, always taking the likeliest token."""
    DATA = 2
    OTHER_MODEL = 3
    GUIDED = 4
    """From the policy, with advice in its context that training leaves out."""
    REPLAYED = 5
    """From the policy at an earlier step, and kept for this one."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Images:
    """The images of some sequences, cut into the squares that one token each stands for. All zeros is no image."""

    pixels: UInt8[Array, "... N side side 3"]
    at: Int[Array, "... N"]
    """Each token's position in its prompt, or in its response."""
    cells: Int[Array, "... N 2"]
    """Its row and column in its picture, which is an image or a tile of one."""
    count: Int[Array, "..."]
    features: Float[Array, "... N D"] | None = None
    """What a frozen tower has made of the pixels, once it has. Whoever changes those must drop these."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stored:
    """The responses that came with the data."""

    tokens: Int[Array, "B S T"]
    length: Int[Array, "B S"]
    """0 where a prompt has fewer than S."""
    written: Bool[Array, "B S T"]
    """The assistant's tokens."""
    is_demonstration: Bool[Array, "B S"]
    """True for at most one: the response to imitate."""
    rewards: dict[str, Float[Array, "B S"]]
    """`"reward"` and any named scores, with NaN where one is missing."""
    images: Images | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prompts:
    """Tokenised prompts. Their text stays on the host, where `ids` finds it."""

    tokens: Int[Array, "B P"]
    length: Int[Array, "B"]
    """0 marks a row that only pads the batch."""
    ids: Int[Array, "B"]
    extras: dict[str, Any] = field(default_factory=dict)
    """Further arrays with a leading axis B. `answer` and `is_chat` are kept here."""
    stored: Stored | None = None
    contexts: "dict[str, Prompts]" = field(default_factory=dict)
    """By model name: what that model is shown instead."""
    images: Images | None = None

    def shown_to(self, model: str) -> "Prompts":
        """The prompts as the named model sees them: its own context if it has one, and otherwise these."""
        return self.contexts.get(model, self)

    @property
    def answer(self) -> UInt8[Array, "B bytes"]:
        """Each gold answer in UTF-8, padded with zeros, for a jitted reward."""
        if keys.ANSWER not in self.extras:
            raise UserError("These prompts have no gold answers. Make them with `data.encode`.")
        return self.extras[keys.ANSWER]

    @property
    def is_chat(self) -> Bool[Array, "B"]:
        """Whether each prompt went through the chat template. Prompts that do not say count as chats."""
        return self.extras.get(keys.IS_CHAT, np.ones(self.length.shape, bool))

    @property
    def step_labels(self) -> Float[Array, "B S T"] | None:
        """The data's label for each step of the stored responses, on the step's last token. All others are NaN."""
        return self.extras.get(keys.STEP_LABELS)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Score:
    """A reward for each response. Where `valid` is false the response is unscored, and `value` is only a filler."""

    value: Float[Array, "B G"]
    valid: Bool[Array, "B G"]

    @classmethod
    def of(cls, values: ArrayLike, valid: ArrayLike = True) -> "Score":
        """Takes rewards of any numeric type as float32; those that are not finite are unscored."""
        value = jnp.asarray(values, jnp.float32)
        scored = jnp.isfinite(value) & jnp.asarray(valid)
        return cls(jnp.where(scored, value, 0.0), scored)


@dataclass(frozen=True)
class Spelling:
    """How token ids read as text. To jit, two with the same size and control tokens are the same."""

    size: int
    controls: tuple[str, ...] = field(repr=False)
    piece: Callable[[int], bytes] = field(compare=False, repr=False)

    def __reduce__(self) -> tuple:
        """So that a rollout can be pickled without its tokenizer."""
        return Spelling, (self.size, self.controls, list(map(self.piece, range(self.size))).__getitem__)

    def __call__(self, ids: Iterable[int]) -> list[str]:
        """A character that several tokens share goes to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(self.piece(token)) for token in ids]


class EpisodeView(NamedTuple):
    """What an environment added to the responses. Without an environment each field is None or empty."""

    turn_rewards: Float[Array, "B G turns"] | None
    """Its reward for each turn."""
    span_rewards: Float[Array, "B G T"] | None
    """Each token's share of its rewards for spans of text."""
    measures: Mapping[str, Float[Array, "B G"]]
    """By name, what it counted in each episode, such as calls of tools."""
    turn_measures: Mapping[str, Float[Array, "B G turns"]]
    """The same for each turn. Only an environment on the host gives these."""
    images: Images | None
    """The images within responses, such as those that tools gave, with the leading axes `[B,G]`."""

    @property
    def max_turns(self) -> int:
        if self.turn_rewards is None:
            raise UserError("This part needs episodes, but the batch has none. Give the algorithm an `environment`.")
        return self.turn_rewards.shape[-1]


class _Views:
    """Typed, read-only views of the `extras` of a rollout or a batch."""

    extras: dict[str, Any]

    @property
    def episode(self) -> EpisodeView:
        """The environment's `turn_rewards`, `span_rewards`, `measures`, `turn_measures` and `images`."""
        return EpisodeView(
            turn_rewards=self.extras.get(keys.TURN_REWARDS),
            span_rewards=self.extras.get(keys.SPAN_REWARDS),
            measures=self.extras.get(keys.MEASURES, {}),
            turn_measures=self.extras.get(keys.TURN_MEASURES, {}),
            images=self.extras.get(keys.IMAGES),
        )

    @property
    def roles(self) -> Mapping[str, Bool[Array, "B G"]]:
        """By name, which episodes each role played. It is empty unless a strategy has several roles."""
        return self.extras.get(keys.ROLES, {})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rollout(_Views):
    """Each prompt once, and G responses to it."""

    prompts: Prompts
    tokens: Int[Array, "B G T"]
    length: Int[Array, "B G"]
    logprobs: Float[Array, "B G T"]
    """The sampler's: scaled by the temperature, and not renormalised for top-k or top-p."""
    written: Bool[Array, "B G T"]
    """The tokens that the policy wrote."""
    turn: Int[Array, "B G T"]
    version: Int[Array, "B G T"]
    """The step whose weights wrote each token."""
    stop: Int[Array, "B G"]
    """A `Stop` for each response."""
    origin: Int[Array, "B G"]
    """An `Origin` for each response."""
    max_new_tokens: int = field(metadata={"static": True})
    """The sampler's limit. T is larger if stored responses are."""
    extras: dict[str, Any] = field(default_factory=dict)
    spelling: Spelling | None = field(default=None, metadata={"static": True}, repr=False)
    """For `show`. A tokenizer has it."""

    def records(
        self, rewards: Score | None = None, advantages: ArrayLike | None = None, rows: Iterable[int] | None = None
    ) -> list[dict[str, Any]]:
        """The responses in those `rows`, token by token, as `samples.jsonl` has them. NaN advantages are left out."""
        rollout, rewards = jax.device_get((replace(self, extras={}), rewards))
        names = {"stop": np.array([x.name.lower() for x in Stop]), "origin": np.array([x.name.lower() for x in Origin])}
        facts = {name: table[getattr(rollout, name)] for name, table in names.items()}
        if rewards:
            facts["reward"] = np.where(rewards.valid, rewards.value, np.array(None))
        return transcribing.records(rollout, facts, advantages, range(len(self.length)) if rows is None else rows)

    def show(self, rewards: Score | None = None, advantages: ArrayLike | None = None, groups: int = 8) -> Any:
        """Its first groups for a notebook, as a report has them. `advantages` are `[B,G]` or `[B,G,T]`."""
        from jaxrl_llm import _html

        shown = _html.groups(self.records(rewards, advantages, range(min(groups, len(self.length)))))
        return _html.Html(_html.render("rollout.html", groups=shown, has_advantages=advantages is not None))

    def _repr_html_(self) -> str | None:
        return self.show().text if self.tokens.ndim == 3 else None

    @property
    def exists(self) -> Bool[Array, "B G T"]:
        return self.length[..., None] > jnp.arange(self.tokens.shape[-1])

    @property
    def valid(self) -> Bool[Array, "B G"]:
        return self.stop != Stop.ABSENT.value

    @property
    def finished(self) -> Bool[Array, "B G"]:
        return self.stop == Stop.FINISHED.value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch(_Views):
    """What a loss trains on. Only the first four fields are needed, so one can be built without sampling."""

    prompts: Prompts
    tokens: Int[Array, "B G T"]
    length: Int[Array, "B G"]
    mask: Bool[Array, "B G T"]
    """The tokens that carry loss."""
    reward: Score | None = None
    rewards: dict[str, Score] = field(default_factory=dict)
    """The named components of `reward`."""
    outcome: Score | None = None
    """At least 1 for a right response. By default `reward`."""
    token_rewards: Float[Array, "B G T"] | None = None
    """The part of `reward` that falls on single tokens. The rest falls on a response's last."""
    advantages: Float[Array, "B G T"] | None = None
    returns: Float[Array, "B G T"] | None = None
    """A critic's targets."""
    sampler_logprobs: Float[Array, "B G T"] | None = None
    old_logprobs: Float[Array, "B G T"] | None = None
    """The trainer's, before the first update on this batch. The update fills them in if they are left out."""
    ref_logprobs: Float[Array, "B G T"] | None = None
    old: dict[str, Float[Array, "B G T ..."]] = field(default_factory=dict)
    """What the parts' `reads` asked for, from before the first update."""
    origin: Int[Array, "B G"] | None = None
    finished: Bool[Array, "B G"] | None = None
    segments: Int[Array, "B G T"] | None = None
    """Each token's turn, step or list item, counted from 0."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Arrays with a leading axis B."""
    step: Int[Array, ""] | None = None
    key: Array | None = None
    """For parts that draw. Each transform and each update gets another."""
    scalars: Metrics = field(default_factory=dict)
    """Numbers for the whole batch, such as adaptive coefficients. They are logged."""
    max_new_tokens: int | None = field(default=None, metadata={"static": True})

    def need(self, name: str) -> Any:
        """An optional field that the caller cannot do without."""
        value = getattr(self, name)
        if value is None:
            raise UserError(f"This part needs `batch.{name}`, which is None. Set it when you build the Batch.")
        return value

    def component(self, name: str) -> Score:
        if name not in self.rewards:
            raise unknown("reward component", name, self.rewards, "Add it to the reward, with the weight 0 if need be.")
        return self.rewards[name]

    def note(self, name: str) -> Array:
        """The array that a strategy or an earlier part left in `extras` under this name."""
        if name not in self.extras:
            raise unknown("note", name, self.extras, "Give the algorithm a `strategy` that leaves it.")
        return self.extras[name]

    @property
    def step_labels(self) -> Float[Array, "B G T"]:
        """For a process reward model: each step's label on its last token, and NaN on all others."""
        return self.note(keys.STEP_LABELS)

    @property
    def greedy_reward(self) -> Score:
        """The reward of the greedy response to each prompt, as `[B,1]`. `responses.sampled(greedy=True)` gives it."""
        if keys.GREEDY_REWARD not in self.extras:
            raise UserError("This batch has no greedy responses. Set `responses` to `sampled(greedy=True)`.")
        return self.extras[keys.GREEDY_REWARD]

    @property
    def verdict(self) -> Score:
        """1 for a right response, whose outcome is at least 1, and 0 for a wrong one."""
        outcome = self.outcome or self.need("reward")
        return Score.of(outcome.value >= 1, outcome.valid)

    def only(self, responses: Bool[Array, "B G"]) -> "Batch":
        """The batch in which all other responses are unscored and carry no loss."""

        def narrow(score: Score | None) -> Any:
            return score and Score.of(score.value, score.valid & responses)

        return replace(
            self,
            mask=self.mask & responses[..., None],
            reward=narrow(self.reward),
            rewards={name: narrow(score) for name, score in self.rewards.items()},
            outcome=narrow(self.outcome),
        )

    def map_groups(self, function: Callable[..., Array], *others: "Batch") -> "Batch":
        """`jax.tree.map` over the arrays that have a leading axis B."""
        grouped = (replace(batch, step=None, key=None, scalars={}) for batch in (self, *others))
        return replace(jax.tree.map(function, *grouped), step=self.step, key=self.key, scalars=self.scalars)


@dataclass(frozen=True)
class Chunk:
    """What a readout sees: the model's outputs at a few positions, and the tokens that came next."""

    hidden: Float[Array, "R L D"]
    logits: Float[Array, "R L V"]
    """Float32 and scaled by the temperature; -inf for ids that the tokenizer lacks."""
    targets: Int[Array, "R L"]
    value: Float[Array, "R L"] | None = None
    """The value head's output, if the policy has one."""
    scores: Float[Array, "R L N"] | None = None
    """A reward model's heads, after it has read the target. It has no `hidden` or `logits`."""
    score: Float[Array, "R L"] | None = None
    """Its only head, or its gate's mixture."""


Readout: TypeAlias = Callable[..., Float[Array, "R L ..."]]
"""`readout(chunk)` reduces a chunk to a few numbers a token. Nothing else of the model's output is kept."""


class Advantage(Protocol):
    """Turns a batch's rewards into advantages, for each response `[B,G]` or for each token `[B,G,T]`."""

    def __call__(self, batch: Batch, /) -> Float[Array, "B G ..."]: ...


@dataclass(frozen=True)
class Span:
    """How a layer's attention departs from the plain causal kind."""

    window: int | None = None
    """A query sees only this many positions, its own among them."""
    softcap: float | None = None


class Attend(Protocol):
    """One layer's attention. The sampler and the trainer run the same model and differ only in this function.

    The query is already scaled. `cache` is this layer's, and None in training.
    """

    def __call__(
        self,
        query: Float[Array, "R L K Q H"],
        key: Float[Array, "R L K H"],
        value: Float[Array, "R L K H"],
        cache: Any,
        span: Span,
        /,
    ) -> tuple[Float[Array, "R L K Q H"], Any]: ...
