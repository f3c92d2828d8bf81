"""How a reward model reads a response, so that its score is the one that transformers gives the same text.

The stop token gives way to the closing of the assistant's turn in the chat template, or after a plain prompt to the
end token. The score is taken at the last token of all that is not the model's padding token, which is often a stop
token too. A response that was cut off is closed in the same way.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxrl_llm.data import Tokenizer
from jaxrl_llm.kernels import TokenIds
from jaxrl_llm.models import heads
from jaxrl_llm.models.image_inputs import gather_features
from jaxrl_llm.models.policy import Policy
from jaxrl_llm.types import Batch, Params

_CHAT = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "73519"}]


class Closed(NamedTuple):
    tokens: Int[Array, "B G W"]
    """Wider than the batch's, with room for the closing and one more place."""
    size: Int[Array, "B G"]
    """How many of them are read when the response's score is taken."""
    end: Int[Array, "B G"]
    """The response's own tokens, up to the last with loss."""

    def after(self, response: Array, offset: Array) -> Array:
        """How many tokens are read for the score at a token. `response` counts along B x G."""
        size, end = self.size.reshape(-1)[response], self.end.reshape(-1)[response]
        return jnp.where(offset + 1 >= end, size, offset + 1)


def closings(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What follows a response to a plain prompt, and to a chat."""
    plain = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    if tokenizer.chat_template is None:
        return plain, plain
    said = _CHAT[-1]["content"]
    text = said + tokenizer.chat_template.render(_CHAT, reply=False).rpartition(said)[2]
    start, whole = (tokenizer.vocabulary.encode(x, add_special=False) for x in (said, text))
    return plain, whole[len(start) :]


def places_added(policy: Policy) -> int:
    """How many more places than its own tokens a response can take up."""
    return max(map(len, closings(policy.tokenizer))) + 1 if policy.scores else 0


def closed(policy: Policy, batch: Batch, room: int) -> Closed:
    tokenizer, width = policy.tokenizer, batch.tokens.shape[-1]
    place, endings = jnp.arange(width + room), closings(tokenizer)
    end = jnp.max(jnp.where(batch.mask, place[:width] + 1, 0), axis=-1, keepdims=True)
    last = jnp.take_along_axis(batch.tokens, jnp.maximum(end - 1, 0), axis=-1)
    body = end - ((end > 0) & jnp.isin(last, jnp.asarray(tokenizer.stop_ids, jnp.int32)))
    kind = jnp.asarray(batch.prompts.is_chat, jnp.int32).reshape(-1, 1, 1)
    table = jnp.asarray([np.pad(np.asarray(x, np.int32), (0, room - len(x))) for x in endings])
    own = jnp.pad(batch.tokens, ((0, 0), (0, 0), (0, room)))
    tokens = jnp.where(place < body, own, table[kind, jnp.clip(place - body, 0, room - 1)])
    counts = place < body + jnp.asarray([len(x) for x in endings])[kind]
    counts &= tokens != (-1 if policy.pad_id is None else policy.pad_id)
    return Closed(tokens, jnp.max(jnp.where(counts, place + 1, 0), axis=-1), end[..., 0])


def scores_in_rows(policy: Policy, params: Params, batch: Batch, length: int) -> Float[Array, "B G T N"]:
    """What `apply_heads` gives at each token, with each response in a row of its own, which must hold it closed."""
    (groups, size, width), weights = batch.tokens.shape, policy.cast(params)
    reading, rows = closed(policy, batch, places_added(policy)), jnp.arange(groups * size)[:, None]
    own, start = reading.tokens.reshape(len(rows), -1), jnp.repeat(batch.prompts.length, size)[:, None]
    tokens = jnp.pad(jnp.repeat(batch.prompts.tokens, size, axis=0), ((0, 0), (0, length)))[:, :length]
    tokens = tokens.at[rows, start + jnp.arange(own.shape[1])].set(own, mode="drop")
    positions = jnp.broadcast_to(jnp.arange(length), tokens.shape)
    is_read = positions < start + jnp.maximum(reading.size, reading.end).reshape(-1, 1)
    ids = TokenIds(jnp.where(is_read, 0, -1), jnp.full_like(tokens, -1), positions)
    attend, recur = policy.kernels.packed_attention(ids), policy.kernels.packed_recurrence(ids)
    view = gather_features(policy.encode_images(weights, batch.prompts.images), length, rows // size, positions)
    states = policy.hidden(weights, tokens, positions, attend, view=view, recur=recur).states
    places = jnp.minimum(start - 1 + reading.after(rows, jnp.arange(width)), length - 1)
    found = heads.apply_heads(weights, states[rows, places], states[rows, start - 1])
    return found.reshape(groups, size, width, -1)


@dataclass(frozen=True, eq=False)
class AnyTokenizer(Tokenizer):
    """Stands for the tokenizer of whichever model it meets, where programs are only compiled."""


def reads_tokens_of(model: Policy, tokenizer: object) -> bool:
    """Whether a model can take a policy's tokens as they are: both have one vocabulary, and format prompts alike."""

    def habits(x: Tokenizer) -> tuple:
        sight = x.image_format and (x.image_format.cell, x.image_format.bucket)
        return x.token_bytes, x.encode("1"), x.chat_template and x.encode(_CHAT[:1]), closings(x)[1], sight

    if isinstance(tokenizer, AnyTokenizer):
        return True
    return isinstance(tokenizer, Tokenizer) and habits(tokenizer) == habits(model.tokenizer)
