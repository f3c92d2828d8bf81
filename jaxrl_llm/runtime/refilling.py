"""Sampling further prompts until the batch is full of useful groups, as DAPO does.

A host reward needs a Python loop, and a jitted step a `while_loop`. `Generation.refilled` is the body of both.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrl_llm.core.generation import Generation
from jaxrl_llm.core.phases import Phases
from jaxrl_llm.core.scored import Scored
from jaxrl_llm.core.state import TrainState
from jaxrl_llm.parallel import hosts
from jaxrl_llm.runtime.collectors import Collected, Collector, Request
from jaxrl_llm.types import Prompts


class Refilling(Collector):
    def __init__(self, inner: Collector, generation: Generation) -> None:
        assert generation.refill
        self._inner = inner
        self._most_rounds = generation.refill.rounds
        self._refilled = jax.jit(generation.refilled)

    def __call__(self, request: Request) -> Collected:
        pool, rounds, metrics = None, [], dict[str, float]()
        while pool is None or pool.wants_more(self._most_rounds):
            new = self._inner(request)
            if pool is None:  # Zeros, so that the first round is the same program as the later ones.
                shapes = self._refilled.eval_shape(None, new.scored)
                pool = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
            pool = hosts.computed_alone(self._refilled, pool, new.scored)
            rounds += new.rounds
            times = {name: x + new.metrics[name] for name, x in metrics.items() if name.startswith("time/")}
            metrics = new.metrics | times
            request = request._replace(draw=request.draw + request.stride, carry=new.carry)
        return new._replace(scored=pool, rounds=rounds, metrics=metrics)


def refilled_in_program(phases: Phases, state: TrainState, prompts: Callable[[Array], Prompts]) -> Scored:
    """The same as a pure function. `prompts` gives each round's, from 0."""
    assert phases.algorithm.refill
    most_rounds = phases.algorithm.refill.rounds
    collect = jax.jit(lambda round: phases.collect(state, prompts(round), round))  # So that it is traced once.
    empty = optax.tree.zeros_like(jax.eval_shape(lambda round: phases.pool(*collect(round)), jnp.int32(0)))

    def add_round(pool: Scored) -> Scored:
        rollout, values = collect(pool.rounds)
        return phases.pool(rollout, values, pool)

    return jax.lax.while_loop(lambda pool: pool.wants_more(most_rounds), add_round, empty)
