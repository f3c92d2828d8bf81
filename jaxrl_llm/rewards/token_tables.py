"""Jitted rewards on a response's exact text, read through tables over the vocabulary."""

import re
import string

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm import verifiers
from jaxrl_llm.data import Tokenizer
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.rewards.base import Reward, jitted
from jaxrl_llm.rewards.from_verifier import each
from jaxrl_llm.types import Rollout

_MOST_STATES = 255
_SPACE = string.whitespace.encode()


def exact_match(tokenizer: Tokenizer) -> Reward:
    """Jitted: 1 if the whole response is the gold, but for ASCII white space round it, however it is tokenised."""
    pieces = tokenizer.token_bytes
    spelled = np.frombuffer(b"".join(pieces), np.uint8)
    sizes, leads, trails = np.array(
        [(len(x), len(x) - len(x.lstrip(_SPACE)), len(x) - len(x.rstrip(_SPACE))) for x in pieces]
    ).T

    def is_gold(tokens: Array, exists: Array, gold: Array) -> Array:
        size, lead, trail, offset = (
            jnp.asarray(x)[tokens] * exists for x in (sizes, leads, trails, sizes.cumsum() - sizes)
        )
        ends, is_solid = size.cumsum(), lead < size
        first = jnp.min(ends - size + lead, where=is_solid, initial=ends[-1])
        last = jnp.max(ends - trail, where=is_solid, initial=0)
        places = first + jnp.arange(len(gold))
        holder = jnp.minimum(jnp.searchsorted(ends, places, side="right"), len(tokens) - 1)
        said = jnp.asarray(spelled)[offset[holder] + places - (ends - size)[holder]]
        return (last - first == jnp.sum(gold > 0)) & jnp.all((said == gold) | (gold == 0))

    def reward(rollout: Rollout) -> Array:
        gold = rollout.prompts.answer
        found = jax.vmap(jax.vmap(is_gold, (0, 0, None)))(rollout.tokens, rollout.written, gold)
        return jnp.where(gold.any(axis=1, keepdims=True), found, jnp.nan)

    return jitted(reward, "exact_match", twin=each(verifiers.exact_match))


def matches(tokenizer: Tokenizer, pattern: str, name: str = "matches") -> Reward:
    """Jitted: 1 if the whole response matches the regular expression, in one table look-up a token.

    A dot matches line breaks too. The pattern is ASCII, with no anchors, look-arounds or back-references.
    """
    moves, accepts = _automaton(pattern)
    table = np.tile(np.arange(len(moves), dtype=np.uint8), (len(tokenizer.token_bytes), 1))
    pieces = list(enumerate(tokenizer.token_bytes))
    for place in range(max(len(piece) for _, piece in pieces)):
        pieces = [(token, piece) for token, piece in pieces if len(piece) > place]
        tokens, letters = np.array([(token, piece[place]) for token, piece in pieces]).T
        table[tokens] = moves[table[tokens], letters[:, None]]

    def read(state: Array, token: tuple[Array, Array]) -> tuple[Array, None]:
        return jnp.where(token[1], jnp.asarray(table)[token[0], state], state), None

    def reward(rollout: Rollout) -> Array:
        tokens = jnp.moveaxis(rollout.tokens, -1, 0), jnp.moveaxis(rollout.written, -1, 0)
        return jnp.asarray(accepts)[jax.lax.scan(read, jnp.zeros(rollout.length.shape, jnp.uint8), tokens)[0]]

    return jitted(reward, name, twin=each(verifiers.matches, name, pattern=pattern))


def _automaton(pattern: str) -> tuple[np.ndarray, np.ndarray]:
    """The next state for each state and byte, and the accepting states. It starts in 0, and the last is a dead end."""
    import interegular

    advice = "Simplify it, or write a host reward."
    flags = "(?si)" if pattern.startswith("(?i)") else "(?s)"
    plain = (
        pattern.removeprefix("(?i)")
        .removeprefix("(?s)")
        .removeprefix("^")
        .removesuffix("" if pattern.endswith("\\$") else "$")
    )
    require(
        plain.isascii() and not re.search(r"\(\?(?!:|P<)", plain),
        f"The pattern '{pattern}' must be ASCII, with no look-around or flag but (?i). {advice}",
    )
    try:
        re.compile(pattern)
        machine = interegular.parse_pattern(flags + plain).to_fsm().reduce()
    except (re.error, interegular.Unsupported, interegular.InvalidSyntax) as error:
        raise UserError(f"Cannot compile the pattern '{pattern}' ({error}). {advice}") from None
    states = [machine.initial, *(machine.states - {machine.initial})]
    require(len(states) <= _MOST_STATES, f"The pattern '{pattern}' needs over {_MOST_STATES} states. {advice}")
    moves = np.full((len(states) + 1, 256), len(states), np.uint8)
    for row, state in enumerate(states):
        for byte in range(256):
            following = machine.map.get(state, {}).get(machine.alphabet[chr(byte)])
            moves[row, byte] = len(states) if following is None else states.index(following)
        moves[row, 0x80:0xC0] = row  # The further bytes of a character.
    return moves, np.array([state in machine.finals for state in states] + [False])
