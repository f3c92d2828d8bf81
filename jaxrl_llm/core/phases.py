"""What a training step computes: `learn(state, pool(*collect(state, prompts)))`. Each phase is a pure function."""

import functools
from dataclasses import dataclass, replace

import optax
from jax.typing import ArrayLike

from jaxrl_llm.core import prepare
from jaxrl_llm.core.algorithm import Algorithm
from jaxrl_llm.core.generation import Generation
from jaxrl_llm.core.gradient import Learner
from jaxrl_llm.core.metrics import age_metrics
from jaxrl_llm.core.scored import Scored
from jaxrl_llm.core.state import TrainState, lay_out, own_weights
from jaxrl_llm.core.update import update
from jaxrl_llm.losses.base import Loss
from jaxrl_llm.models import Policy
from jaxrl_llm.rewards.base import Reward, Values
from jaxrl_llm.rewards.batches import to_batch
from jaxrl_llm.rollout import Sampling
from jaxrl_llm.types import Batch, Metrics, Prompts, Rollout


@dataclass(frozen=True, eq=False)
class Phases:
    """The models, algorithm, reward and optimiser of a step, and the pure functions that they make."""

    learner: Learner
    algorithm: Algorithm
    reward: Reward | None
    optimizer: optax.GradientTransformation
    sampling: Sampling

    def collect(self, state: TrainState, prompts: Prompts, round: ArrayLike = 0) -> tuple[Rollout, Values]:
        """Samples responses to `prompts` and runs the jitted rewards. Each `round` has random draws of its own."""
        return self.generation(own_weights(state), prompts, state.key, state.draws + round, state.step)

    def pool(self, rollout: Rollout, values: Values, before: Scored | None = None) -> Scored:
        """The groups to train on, given all the reward's components. A refill adds to the pool from `before`."""
        scored = self.generation.scored(rollout, values)
        return self.policy.layout.constrain(self.generation.refilled(before, scored))

    def learn(self, state: TrainState, pool: Scored) -> tuple[TrainState, Metrics]:
        """Computes the advantages of the pool's responses, and updates the weights on them."""
        state, batch = self.prepare_pool(state, pool)
        return self.update(state, batch, pool.metrics)

    def train(self, state: TrainState, batch: Batch, known: Metrics | None = None) -> tuple[TrainState, Metrics]:
        """`learn` for a batch from anywhere. Parts that observe metrics see the `known` ones besides the update's."""
        state, batch = self.prepare(state, batch)
        return self.update(state, batch, known)

    def batch(self, rollout: Rollout, values: Values) -> Batch:
        """The responses and their rewards, before any transform."""
        return to_batch(self.reward, rollout, values, self.sampling.max_new_tokens)

    def prepare_pool(self, state: TrainState, pool: Scored) -> tuple[TrainState, Batch]:
        """`prepare` for a pool, whose prompts then count as drawn."""
        batch = prepare.with_read(self.batch(pool.rollout, pool.values), pool.read)
        if self.reward:
            batch = replace(batch, scalars=batch.scalars | age_metrics(pool.rollout, state.step))
        return self.prepare(replace(state, draws=state.draws + pool.rounds), batch)

    def prepare(self, state: TrainState, batch: Batch) -> tuple[TrainState, Batch]:
        """The batch that the loss will see: transformed, with its advantages and the reference's log-probabilities."""
        return prepare.prepare(self.learner, self.algorithm, state, batch)

    def update(
        self, state: TrainState, batch: Batch, known: Metrics | None, loss: Loss | None = None
    ) -> tuple[TrainState, Metrics]:
        """The optimiser's updates on a prepared batch, and then the hooks. `loss` is by default the algorithm's."""
        state, metrics = update(self.learner, self.algorithm, self.optimizer, state, batch, loss)
        metrics = (known or {}) | batch.scalars | metrics | {"tokens/with_loss": batch.mask.sum()}
        state = replace(state, memory=prepare.observe(self.algorithm, metrics, state.memory))
        for hook in self.algorithm.hooks:
            state = hook(state, self)
        return lay_out(self.learner, state), self.policy.layout.constrain(metrics)

    @property
    def policy(self) -> Policy:
        """The model that samples and is trained."""
        return self.learner.policy

    @functools.cached_property
    def generation(self) -> Generation:
        return Generation.of(self.algorithm, self.learner, self.reward, self.sampling)
