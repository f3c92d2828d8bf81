"""The last number in a response, read on the device by the definition in `verifiers.numbers`."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int, UInt8

from jaxrl_llm.data import Tokenizer
from jaxrl_llm.rewards.base import Reward, jitted
from jaxrl_llm.rewards.from_verifier import each
from jaxrl_llm.types import Rollout
from jaxrl_llm.verifiers import maths
from jaxrl_llm.verifiers.numbers import DECORATION, MINUS

_PLACES = 32  # On each side of the point.


def last_number(tokenizer: Tokenizer, require_finished: bool = True) -> Reward:
    """Jitted: 1 if a response's last number equals the gold answer, else 0. Unscored if the gold is not one number.

    With `require_finished`, a response that was cut off gets 0, since its last number may be a step or half a number.
    """
    table = _character_table(tokenizer.token_bytes)

    def reward(rollout: Rollout) -> Array:
        said = _read_tokens(table, rollout.tokens, rollout.written)
        gold = jax.vmap(_read)(rollout.prompts.answer)
        is_right = said.found & jnp.all(said.digits == gold.digits[:, None], axis=-1)
        if require_finished:
            is_right &= rollout.finished
        return jnp.where((gold.found & gold.is_alone)[:, None], is_right, jnp.nan)

    return jitted(reward, "last_number", twin=each(maths.last_number))


def same_last_number(token_bytes: list[bytes], tokens: Int[Array, "B G T"], mask: Array) -> Bool[Array, "B G G"]:
    """Which responses of a group end on the same number. Those that have none count as agreeing with each other."""
    said = _read_tokens(_character_table(token_bytes), tokens, mask)
    digits = jnp.where(said.found[..., None], said.digits, 10)
    return jnp.all(digits[:, :, None] == digits[:, None, :], axis=-1)


def _character_table(token_bytes: list[bytes]) -> np.ndarray:
    """Each token's bytes, padded with 0. Only the five bytes before a digit can matter, so longer runs are cut."""
    spellings = [re.sub(rb"\D+(\D{5})", rb" \1", piece.replace(b"\0", b" ")) for piece in token_bytes]
    width = max(map(len, spellings))
    return np.frombuffer(b"".join(piece.ljust(width, b"\0") for piece in spellings), np.uint8).reshape(-1, width)


class _Number(NamedTuple):
    digits: Int[Array, "places"]
    """The signed digit in each decimal place, so that equal values have equal arrays."""
    found: Bool[Array, ""]
    is_alone: Bool[Array, ""]


def _read_tokens(table: np.ndarray, tokens: Int[Array, "B G T"], mask: Bool[Array, "B G T"]) -> _Number:
    spelled = jnp.where(mask[..., None], jnp.asarray(table)[tokens], 0)
    return jax.vmap(jax.vmap(_read))(spelled.reshape(*tokens.shape[:2], -1))


def _read(spelled: UInt8[Array, "N"]) -> _Number:
    """The last number in some bytes, among which zeros are gaps."""
    size = len(spelled)
    index = jnp.arange(size)
    text = (
        jnp.zeros_like(spelled).at[jnp.where(spelled > 0, jnp.cumsum(spelled > 0) - 1, size)].set(spelled, mode="drop")
    )
    padded = jnp.pad(text, 4)

    def one_of(characters: bytes, offset: int = 0) -> Array:
        members = np.isin(np.arange(256), list(characters))
        return jnp.asarray(members)[padded[4 + offset : 4 + offset + size]]

    def digit(offset: int = 0) -> Array:
        return one_of(b"0123456789", offset)

    def follows_word(offset: int, also: bytes) -> Array:
        return one_of(bytes(b for b in range(128) if chr(b).isalnum()) + also, offset)

    point = one_of(b".") & digit(1) & (digit(-1) | ~follows_word(-1, b"."))
    comma = one_of(b",") & digit(-1) & digit(1) & digit(2) & digit(3) & ~digit(4)
    last = jnp.max(index, where=digit(), initial=-1)
    before = jnp.max(index, where=~(digit() | point | comma) & (index < last), initial=-1)
    inside = (index > before) & (index <= last)

    wide = MINUS.encode()
    hyphen = one_of(b"-") & ~follows_word(-1, b")")
    minus = one_of(wide[2:]) & one_of(wide[1:2], -1) & one_of(wide[:1], -2) & ~follows_word(-3, b")")
    sign_width = jnp.sum(hyphen + 3 * minus, where=index == before)

    counted = digit() & inside
    whole_digits = jnp.sum(counted & (jnp.cumsum(point & inside) == 0))
    place = _PLACES + whole_digits - jnp.cumsum(counted)
    value = jnp.where(counted, text.astype(jnp.int32) - ord("0"), 0)
    fits = (place >= 0) & (place < 2 * _PLACES)
    digits = jnp.zeros(2 * _PLACES, jnp.int32).at[jnp.where(fits, place, 2 * _PLACES)].add(value, mode="drop")
    return _Number(
        digits=jnp.where(sign_width > 0, -digits, digits),
        found=(last >= 0) & (jnp.sum(point & inside) <= 1) & jnp.all(fits | (value == 0)),
        is_alone=jnp.all(((index > before - sign_width) & (index <= last)) | one_of(b"\0" + DECORATION.encode())),
    )
