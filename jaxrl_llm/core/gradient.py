"""Readouts and gradients of a whole batch, computed a microbatch at a time.

The loss always sees the whole batch, so its value and gradient cannot depend on how the batch is cut up. Only the
models run in pieces: the loss's cotangents for the readouts are pulled back through one microbatch after another.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Bool, Float

from jaxrl_llm.core.microbatches import MicrobatchLoop
from jaxrl_llm.core.packing import Microbatching, Room, Rows
from jaxrl_llm.errors import require
from jaxrl_llm.losses.base import Loss, LossFunction, Outputs, has_tokens
from jaxrl_llm.models import Policy, heads
from jaxrl_llm.models.policy import VALUE_HEAD
from jaxrl_llm.models.towers import TOWER
from jaxrl_llm.parts import POLICY, Model
from jaxrl_llm.readouts import Across, logprobs, models_of, of
from jaxrl_llm.types import Batch, Metrics, Params, Readout

Named = Mapping[str, Params]


class Gradient(NamedTuple):
    """The loss on a batch, with its metrics and its gradients."""

    loss: Float[Array, ""]
    metrics: Metrics
    grads: Params
    """The gradient for the policy's trained weights. It is empty if the loss does not use the policy."""
    outputs: Outputs
    """The readouts for the loss's relevant responses; fillers for the others."""
    other_grads: Named
    """By name, the gradients for the other trained models that the loss reads."""


@dataclass(frozen=True)
class Learner:
    """Runs a policy on a `Batch`, a microbatch at a time, for log-probabilities and gradients. `temperature` must be
    the one that the batch was sampled at.
    """

    policy: Policy
    temperature: float = 1.0
    microbatching: Microbatching = field(default_factory=Microbatching)
    models: Mapping[str, Policy] = field(default_factory=dict, hash=False)
    """By name, the other models that are not copies of the policy."""
    actors: Mapping[str, Model] = field(default_factory=dict, hash=False)
    """By role: the model that takes the policy's place, in every readout, for that role's episodes."""
    room: Room | None = field(default=None, kw_only=True)
    """What the training loop knows of one batch's lengths, by which that batch gets shorter rows."""

    def on(self, mesh: Mesh) -> "Learner":
        """The same learner with all its models on another mesh."""
        return replace(self, policy=self.policy.on(mesh), models={name: x.on(mesh) for name, x in self.models.items()})

    def policy_of(self, name: str, params: Params) -> Policy:
        """The model that has this name and these weights."""
        if name in self.models:
            return self.models[name]
        if head := heads.of_weights(params):
            return self.policy.with_scores(head)
        return self.policy.with_value_head if VALUE_HEAD in params and not self.policy.value_head else self.policy

    def read(
        self,
        params: Params,
        batch: Batch,
        readouts: Mapping[str, Readout] | None = None,
        selected: Bool[Array, "B G"] | None = None,
        others: Named | None = None,
    ) -> Outputs:
        """Runs the models forward, and gives `readouts`, by default `"logprobs"`, as `[B,G,T]`. It skips responses that
        are not `selected`.

        `others` has the whole weights of any other models that the readouts name.
        """
        batch, named = jax.tree.map(jnp.asarray, batch), {POLICY.name: params, **(others or {})}
        runs = self._passes(named, batch, readouts or {"logprobs": logprobs}, selected)

        def add(outputs: Outputs, run: MicrobatchLoop) -> Outputs:
            weights = {name: policy.cast(named[name]) for name, policy in run.policies.items()}
            seen = {name: run.features(name, own) for name, own in weights.items()}
            return run.loop(lambda rows, outputs: run.scatter(outputs, rows, run.forward(weights, seen, rows)), outputs)

        return functools.reduce(add, runs, runs[0].fillers())

    def gradient(self, params: Params, batch: Batch, loss: LossFunction, others: Named | None = None) -> Gradient:
        """The loss and its gradient. Without `batch.old_logprobs` the batch counts as on-policy: every ratio is 1."""
        batch, loss, named = jax.tree.map(jnp.asarray, batch), Loss.of(loss), {POLICY.name: params, **(others or {})}
        wanted, relevant = loss.outputs, loss.relevant(batch)

        @jax.named_scope("loss")
        def evaluate(outputs: Outputs) -> tuple[Array, Metrics]:
            old = jax.lax.stop_gradient(outputs.get("logprobs")) if batch.old_logprobs is None else batch.old_logprobs
            return loss(outputs, replace(batch, old_logprobs=old))

        differentiate, cotangents = jax.grad(lambda outputs: evaluate(outputs)[0]), None
        if not loss.separable:
            outputs = self.read(params, batch, wanted, relevant, others)
            cotangents = differentiate(outputs)
            moves = [(x != 0).reshape(*batch.mask.shape, -1).any(axis=-1) for x in cotangents.values()]
            relevant &= (jnp.stack(moves) & batch.mask).any(axis=(0, -1))
        runs, grads = self._passes(named, batch, wanted, relevant), dict[str, Params]()
        outputs = runs[0].fillers() if loss.separable else outputs
        for run in runs:
            found, outputs = _pull_back(run, named, outputs, cotangents or differentiate)
            grads |= {name: jax.tree.map(jnp.add, grads[name], x) if name in grads else x for name, x in found.items()}
        value, metrics = evaluate(outputs)
        work = (replace(runs[0], selected=relevant) if len(runs) > 1 else runs[0]).work()
        return Gradient(value, metrics | work, grads.pop(POLICY.name, {}), outputs, grads)

    def _passes(
        self, named: Named, batch: Batch, readouts: Mapping[str, Readout], selected: Array | None
    ) -> list[MicrobatchLoop]:
        """A loop over microbatches for the policy's responses, and one for those of each model that plays a role in its
        place.
        """
        selected, shares = has_tokens(batch) if selected is None else selected, dict[Model, Array]()
        reads_policy = any(POLICY in models_of(readout) for readout in readouts.values())
        for role, model in self.actors.items() if reads_policy and batch.roles else ():
            shares[model] = batch.roles[role] | shares.get(model, False)
        room = self.room.places if self.room and self.room.holds(batch) else None
        settings = self.temperature, self.microbatching, {*self.models}, room
        runs = []
        for actor, share in {
            POLICY: ~functools.reduce(jnp.logical_or, shares.values(), jnp.array(False)),
            **shares,
        }.items():
            own = {name: _acted_by(actor, readout) for name, readout in readouts.items()}
            names = sorted({model.name for readout in own.values() for model in models_of(readout)})
            for name in names:
                require(name in named, f"A readout needs the model '{name}'. Give its weights in `others`.")
            policies = {name: self.policy_of(name, named[name]) for name in names}
            runs.append(MicrobatchLoop(policies, own, batch, selected & share, *settings))
        return runs


def _acted_by(actor: Model, readout: Readout) -> Readout:
    function = readout.function if isinstance(readout, Across) else readout
    return of(function, *(actor if model == POLICY else model for model in models_of(readout)))


def _pull_back(
    run: MicrobatchLoop, named: Named, outputs: Outputs, cotangents: Outputs | Callable[[Outputs], Outputs]
) -> tuple[Named, Outputs]:
    """Each trained model's gradient in a pass. If `cotangents` is a function, `outputs` is filled in on the way."""
    policies = run.policies
    learners = {model.name for readout in run.readouts.values() for model in models_of(readout) if model.trained}
    halves: dict[str, tuple[Params, Params]] = {
        name: x.split(named[name]) if name in learners else ({}, named[name]) for name, x in policies.items()
    }
    weights = {name: policies[name].cast(halves[name][0]) for name in sorted(learners)}
    fixed = {name: policy.cast(halves[name][1]) for name, policy in policies.items()}

    def lay_out(sums: Named) -> Named:
        return {name: policies[name].lay_out(tree) for name, tree in sums.items()}

    def whole(name: str, weights: Named) -> Params:
        return policies[name].join(weights.get(name, {}), fixed[name])

    # A tower runs once for all microbatches. If it is trained, the gradient of its features is summed like a weight's.
    towers = {name: {TOWER: own.pop(TOWER)} for name, own in weights.items() if TOWER in own}
    moving, see_back = jax.vjp(lambda towers: {name: run.features(name, x) for name, x in towers.items()}, towers)
    seen = {name: run.features(name, fixed[name]) for name in policies if name not in towers}

    # The gradient of stacked layers is added to its sum inside their scan, so they are not differentiated by directly.
    stacks = {}
    for name in weights:
        stacks[name], weights[name] = policies[name].split_stacked(weights[name])
        fixed[name] = policies[name].join(stacks[name], fixed[name])

    def accumulate(rows: Mapping[str, Rows], carry: tuple[Any, Outputs]) -> tuple[Any, Outputs]:
        def forward(weights: Named, moving: Named, of_stacks: Named) -> Outputs:
            return run.forward({name: whole(name, weights) for name in policies}, {**seen, **moving}, rows, of_stacks)

        (of_weights, of_features, of_stacks), outputs = carry
        fresh, pull_back = jax.vjp(forward, weights, moving, of_stacks)
        outputs = run.scatter(outputs, rows, fresh) if callable(cotangents) else outputs
        found = cotangents(outputs) if callable(cotangents) else cotangents
        *new, of_stacks = pull_back(run.gather({name: found[name] for name in fresh}, rows))
        of_weights, of_features = jax.tree.map(jnp.add, [of_weights, of_features], new)
        return (lay_out(of_weights), of_features, lay_out(of_stacks)), outputs

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (weights, moving, stacks))
    start = lay_out(zeros[0]), zeros[1], lay_out(zeros[2])
    (of_weights, of_features, of_stacks), outputs = run.loop(accumulate, (start, outputs))
    total = {name: policies[name].join(own, of_stacks[name]) for name, own in of_weights.items()}
    for name, found in jax.tree.map(lambda x: x.astype(jnp.float32), see_back(of_features)[0]).items():
        total[name] |= found
    return {name: jax.vjp(policies[name].arrange, halves[name][0])[1](total[name])[0] for name in total}, outputs
