"""Reward models as rewards."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm import masked, models, parallel, readouts
from jaxrl_llm.data import Formatting, Response, Tokenizer
from jaxrl_llm.data.contexts import with_reference
from jaxrl_llm.data.examples import find_prompt
from jaxrl_llm.data.formatting import Encoded, encode_example
from jaxrl_llm.data.observations import as_data
from jaxrl_llm.errors import UserError, require, unknown
from jaxrl_llm.extras import IS_CHAT
from jaxrl_llm.models import Policy, scoring
from jaxrl_llm.parts import REWARD_MODEL
from jaxrl_llm.rewards.base import Reading, Reward, combined, hosted, jitted
from jaxrl_llm.rewards.hosted import Completion, Hosted, Progress
from jaxrl_llm.transforms.segments import steps_of
from jaxrl_llm.types import Batch, Params, Prompts, Readout, Rollout, Score

_POOLS: dict[str, Callable[[Array, Array], Array]] = {
    "min": lambda q, ends: jnp.min(q, axis=-1, where=ends, initial=1.0),
    "product": lambda q, ends: jnp.prod(q, axis=-1, where=ends),
    "mean": lambda q, ends: masked.mean(q, ends, axis=-1),
}
_SHORTEST_ROW = 64


def reward_model(
    tokenizer: Tokenizer,
    source: str = "",
    name: str = REWARD_MODEL.name,
    weights: Sequence[float] | None = None,
    steps: str = "",
    separator: str = "\n",
    chat: str = "auto",
) -> Reward:
    """A reward model's score. It is jitted if the model takes the policy's tokens, and else a host reward.

    Args:
        tokenizer: the policy's.
        source: the hub id or folder of a `...ForSequenceClassification` model. Without one it is the run's model
            `name`, which the run trains or is given.
        weights: one for each of its heads, if it has several and no gate.
        steps: for a process reward model: the "min", "product" or "mean" of sigmoid(score) at each step's end.
        chat: on the host, which text prompts it sees as a user's message, as in `data.chat`.
    """
    if steps and steps not in _POOLS:
        raise unknown("way to pool steps", steps, _POOLS)
    model, formatting = replace(REWARD_MODEL, name=name, source=str(source)), Formatting(chat)
    readout = readouts.of(readouts.score if weights is None else readouts.scores, model)

    def score(batch: Batch, probe: Any) -> Array:
        found = probe.read(batch, {name: readout})[name]
        if weights is not None:
            heads = found.shape[-1]
            require(
                len(weights) == heads, f"'{name}' has {heads} heads, but {len(weights)} weights. Give one for each."
            )
            found = found @ jnp.asarray(weights, jnp.float32)
        if not steps:
            return readouts.at_end(found, batch.mask)
        ends = masked.segment_ends(batch.mask, steps_of(separator, probe.token_bytes, batch))
        return _POOLS[steps](jax.nn.sigmoid(found), ends)

    def of_rollout(rollout: Rollout, probe: Any) -> Array:
        return score(
            Batch(rollout.prompts, rollout.tokens, rollout.length, rollout.written, extras=rollout.extras), probe
        )

    if not source:
        return jitted(Reading(of_rollout, model), name, hosted(name, Hosted(_refuse, asks_a_model=True)))
    policy = models.load_policy(source, "auto", parallel.make_mesh(devices=jax.local_devices()))
    if policy.scores is None:
        raise UserError(
            f"'{source}' is a language model, which gives no score. Use a ...ForSequenceClassification model, or train "
            "one with the recipe 'reward_model' and export it."
        )
    twin = hosted(
        name,
        Hosted(
            _OnText(policy, source, formatting, score),
            needs=("answer",) * bool(policy.scores.reference),
            asks_a_model=True,
        ),
    )
    if not scoring.reads_tokens_of(policy, tokenizer):
        return twin
    return jitted(Reading(of_rollout, replace(model, scores=policy.scores)), name, twin)


def ensemble(*members: Reward, worst: float = 1.0, variance: float = 0.0) -> Reward:
    """A reward from several others: (1 - worst) * the members' mean + worst * their minimum - variance * their
    population variance.

    From "Reward Model Ensembles Help Mitigate Overoptimization": the worst case by default, and with `worst=0` the
    mean, or with `variance=0.5` the uncertainty-weighted form. `worst=0.6` is the blend of "Reward-Robust RLHF in
    LLMs" (unconfirmed), with the mean for its nominal head. The members must share a scale.
    """
    require(0 <= worst <= 1 and variance >= 0, f"Need worst in [0, 1] and variance >= 0, not {worst} and {variance}.")

    def total(*scores: Score) -> Score:
        values, valid = jnp.stack([x.value for x in scores]), jnp.stack([x.valid for x in scores]).all(axis=0)
        return Score.of((1 - worst) * values.mean(0) + worst * values.min(0) - variance * values.var(0), valid)

    joined = combined(total, *members)
    return replace(joined, outcome=lambda found: total(*(x.outcome(found) for x in members)))


def _refuse(completions: Sequence[Completion], progress: Progress) -> list[Any]:
    raise UserError("Outside a run, a reward model needs its folder or hub id. Write reward_model('NAME').")


@dataclass(eq=False)
class _OnText:
    """Tokenises text for the model, and scores it on this host's devices, in rows whose length is a power of two."""

    policy: Policy
    source: str
    formatting: Formatting
    score: Callable[[Batch, Any], Array]

    def __call__(self, completions: Sequence[Completion], progress: Progress) -> list[float | None]:
        rows, found = dict[int, list[tuple[int, Encoded]]](), dict[int, float]()
        for index, completion in enumerate(completions):
            if (row := self._encode(completion)) is not None:
                size = len(row.prompt) + len(row.responses[0][0]) + self._room
                rows.setdefault(max(1 << (size - 1).bit_length(), _SHORTEST_ROW), []).append((index, row))
        for length, alike in rows.items():
            count = max(self.policy.backend.row // length, 1) * self.policy.layout.count("rows")
            for start in range(0, len(alike), count):
                indices, chosen = zip(*alike[start : start + count], strict=True)
                scores = np.asarray(self._run(self._params, _batch(self.policy.tokenizer, chosen, count, length)))
                found |= zip(indices, scores[:, 0].tolist(), strict=False)
        return [found.get(index) for index in range(len(completions))]

    def _encode(self, completion: Completion) -> Encoded | None:
        example, head = completion.example, self.policy.scores
        if head and head.reference:
            if example.answer is None:
                return None
            example = replace(example, prompt=with_reference(example, head.reference))
        asks = example.is_question or (find_prompt(example.columns) or "prompt").strip().lower() != "prompt"
        response = Response(as_data(self.policy.tokenizer, completion.text))
        example = replace(example, is_question=asks, responses=(response,), contexts={})
        return encode_example(self.policy.tokenizer, example, self.formatting, responses=True)

    @functools.cached_property
    def _room(self) -> int:
        return scoring.places_added(self.policy)

    @functools.cached_property
    def _params(self) -> Params:
        return models.load_params(self.policy, self.source)

    @functools.cached_property
    def _run(self) -> Callable[[Params, Batch], Array]:
        return jax.jit(lambda params, batch: self.score(batch, _Probe(self.policy, params)))


@dataclass(frozen=True)
class _Probe:
    policy: Policy
    params: Params

    @property
    def token_bytes(self) -> list[bytes]:
        return self.policy.tokenizer.token_bytes

    def read(self, batch: Batch, wanted: Mapping[str, Readout]) -> dict[str, Array]:
        found = scoring.scores_in_rows(self.policy, self.params, batch, batch.tokens.shape[-1])
        return {name: read(self.policy.chunk(None, found, batch.tokens)) for name, read in wanted.items()}


def _batch(tokenizer: Tokenizer, rows: Sequence[Encoded], count: int, length: int) -> Batch:
    """One response to each prompt. Spare places repeat the first."""
    rows = [*rows, *[rows[0]] * (count - len(rows))]

    def stack(parts: list[np.ndarray]) -> tuple[Any, Any]:
        return np.stack([np.pad(x, (0, length - len(x))) for x in parts]), np.array([len(x) for x in parts], np.int32)

    (tokens, sizes), extras = (
        stack([row.responses[0][0] for row in rows]),
        {IS_CHAT: np.array([x.is_chat for x in rows])},
    )
    placed = [row.images[""] for row in rows]
    images = tokenizer.sight.stack(placed, (count,)) if any(x.at for x in placed) else None
    prompts = Prompts(*stack([row.prompt for row in rows]), jnp.arange(count), extras, images=images)
    return Batch(prompts, tokens[:, None], sizes[:, None], np.arange(length) < sizes[:, None, None])
