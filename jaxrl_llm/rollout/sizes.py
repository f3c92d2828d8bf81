"""The sampler's shapes: its slots and its pool of cache pages, from the model and the memory that it may use."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxrl_llm.kernels import Reach
from jaxrl_llm.models import Policy
from jaxrl_llm.parallel.capacity import bytes_per_device
from jaxrl_llm.rollout.sampling import Sampling

_WAVES_OF_PROMPTS = 4  # A slow response keeps its prompt, so there is room for a few times what fills the slots.
_FEWER = 5 / 8
_STATES_OVER_PAGES = 0.5  # The memory of recurrent layers' states, as a share of what the pool of pages may take.


class Width(NamedTuple):
    """One compiled form of the decoding step. The sampler uses the cheapest that holds its running responses."""

    slots: int
    pages: int
    """How many of the pool's lowest pages the responses may hold."""
    prompt_pages: int
    """How many of its highest the prompts may."""
    reach: Reach = Reach(1, 1)
    """The segments that those lie in."""
    drafts: int = 0
    """How many guessed tokens follow each slot's own in a pass."""


class Sizes(NamedTuple):
    """Each shard of rows has a queue, slots and a pool of its own. All numbers but `shards` are for one shard."""

    shards: int
    groups: int
    """In its queue. With more shards than prompts, a prompt's responses are cut into several groups."""
    members: int
    """Responses in a group."""
    prompts: int
    """How many groups can be running at once."""
    page: int
    """Tokens in a page."""
    blocks: int
    """The most pages that a prompt or a response has."""
    prompt_pages: int
    """How many pages prompts can count on."""
    segments: tuple[int, ...]
    """The pages in each array of the pool. Responses take the lowest free pages, and prompts the highest."""
    widths: tuple[Width, ...]
    """From the costliest, which holds all that is admitted, to the cheapest."""
    can_run_out: bool
    """Whether responses that fill all slots can outgrow the pool."""
    states: int = 0
    """For how many sequences recurrent layers have a state: each slot's, and each running group's prompt."""

    @classmethod
    def of(cls, policy: Policy, sampling: Sampling, prompts: int, prompt_tokens: int, on_host: bool = False) -> "Sizes":
        """For a `policy` in the sampler's layout, and a batch of `prompts` that are padded to `prompt_tokens`.

        Episodes `on_host` keep all their prompts in the cache at once, unless each needs a recurrent state.
        """
        backend, shards = policy.backend, policy.layout.count("rows")
        members = _ceil(sampling.group_size, _ceil(shards, prompts))
        groups = _ceil(prompts * _ceil(sampling.group_size, members), shards)
        prompt_blocks = _ceil(prompt_tokens, backend.page)
        response_blocks = _ceil(sampling.max_new_tokens, backend.page)

        # Nothing is known of what else the device holds, so half of it is left alone.
        unclaimed = (backend.memory - bytes_per_device(policy.abstract_params)) // 2
        tokens = sampling.cache_tokens or cache_tokens_in(policy, unclaimed)
        allowed = max(tokens // shards // backend.page, prompt_blocks + response_blocks)
        most = min(backend.slots, allowed)
        if policy.states:
            room = _STATES_OVER_PAGES * allowed * backend.page * token_bytes(policy) / state_bytes(policy)
            most = max(min(most, int(room / (1 + min(_WAVES_OF_PROMPTS / members, 1)))), 1)
        slots = _ceil(sampling.slots, shards) if sampling.slots else most
        slots = min(slots, groups * members)
        keeps_all = on_host and not policy.states
        running = groups if keeps_all else min(_WAVES_OF_PROMPTS * _ceil(slots, members), slots, groups)
        for_prompts, for_responses = running * prompt_blocks, slots * response_blocks
        pages = min(allowed, for_prompts + for_responses)
        top = min(for_prompts, max(pages // 2, pages - for_responses, prompt_blocks), pages - response_blocks)

        halved = [slots >> n for n in range(1, sampling.narrowings + 1)]
        narrower = [Width(count, pages, pages) for count in halved if count >= backend.fewest_slots]
        segments: tuple[int, ...] = (pages,)
        widths = (Width(slots, pages, pages), *narrower)
        if backend.reads_whole_segments:
            segments, widths = _segmented(slots, pages, top, for_responses, sampling.narrowings, backend.fewest_slots)
        widths = tuple(x._replace(reach=x.reach._replace(longest=sampling.max_new_tokens)) for x in widths)
        widths = _with_drafts(widths, policy, sampling)
        blocks, can_run_out = max(prompt_blocks, response_blocks), pages < for_prompts + for_responses
        states = slots + running if policy.states else 0
        return cls(shards, groups, members, running, backend.page, blocks, top, segments, widths, can_run_out, states)

    @property
    def slots(self) -> int:
        return self.widths[0].slots

    @property
    def pages(self) -> int:
        return sum(self.segments)

    @property
    def cache_tokens(self) -> int:
        """In all shards together."""
        return self.shards * self.pages * self.page

    @property
    def stride(self) -> int:
        """The most tokens that are sampled between two turns of the scheduler, which grants their pages ahead."""
        return max(self.page // 4, 1)

    def dealt(self, prompts: int, group_size: int) -> np.ndarray:
        """`[shards, groups, members]`: each queue's responses, counted along B x G. Gaps have the number B x G."""
        numbers = np.arange(prompts * group_size).reshape(prompts, group_size)
        table = np.pad(numbers, ((0, 0), (0, -group_size % self.members)), constant_values=numbers.size)
        table = table.reshape(-1, self.members)
        table = np.pad(table, ((0, self.shards * self.groups - len(table)), (0, 0)), constant_values=numbers.size)
        return table.reshape(self.groups, self.shards, self.members).swapaxes(0, 1).astype(np.int32)


def _with_drafts(widths: tuple[Width, ...], policy: Policy, sampling: Sampling) -> tuple[Width, ...]:
    """Unless the user has said how many, guesses fill only passes that are bound by reading the weights.

    With experts there is no such pass, since more tokens read more of them. A recurrent layer could not take a wrong
    guess back, so with one there are none.
    """
    if policy.states:
        return widths
    if sampling.draft_tokens is not None:
        return tuple(x._replace(drafts=sampling.draft_tokens) for x in widths)
    most, free = 0 if policy.network.has_experts else policy.backend.drafts, policy.backend.fewest_slots
    last_few = free // (1 + most)
    if most and sampling.narrowings and 0 < last_few < widths[-1].slots:
        widths += (widths[-1]._replace(slots=last_few),)
    return tuple(x._replace(drafts=max(min(most, free // x.slots - 1), 0)) for x in widths)


def _segmented(
    slots: int, pages: int, top: int, for_responses: int, narrowings: int, fewest_slots: int
) -> tuple[tuple[int, ...], tuple[Width, ...]]:
    """The segments and widths for a kernel that reads whole segments, of a pool whose `top` pages are the prompts'."""
    own = pages - top
    fewer_slots, fewer_prompts = math.ceil(_FEWER * slots), math.ceil(_FEWER * top)
    # Prompts' pages that responses may use too are read twice, which pays only if they are many.
    most = pages if own < for_responses and 10 * top > pages else own
    shapes = [(slots, most, top)]
    if narrowings and own < for_responses and fewer_slots >= fewest_slots:
        shapes.append((fewer_slots, most, fewer_prompts))  # For long responses, few of which fill the pool.
    if narrowings:
        shapes += [(slots, 2 * own // 3, top), (slots, own // 3, top)]  # Also for the start, when all are short.
    for n in range(1, narrowings):
        shapes.append((max(slots // 4**n, min(slots, fewest_slots)), own // 3 ** (n + 1), fewer_prompts))
    shapes = [shape for shape in dict.fromkeys(shapes) if shape[1]]
    ends = sorted({0, own, pages, *(low for _, low, _ in shapes), *(pages - high for _, _, high in shapes)})
    widths = [
        Width(count, low, high, Reach(ends.index(low), len(ends) - 1 - ends.index(pages - high)))
        for count, low, high in shapes
    ]
    return tuple(end - start for start, end in itertools.pairwise(ends)), tuple(widths)


def cache_tokens_in(policy: Policy, free_bytes: int) -> int:
    """How many tokens the cache of all shards may have, if each device has `free_bytes` for sampling.

    `policy` is in the sampler's layout. Its copy of the weights comes out of those bytes.
    """
    share = policy.backend.cache_share * (free_bytes - policy.copy_bytes)
    share /= 1 + _STATES_OVER_PAGES * bool(policy.states)
    pages = max(int(share) // token_bytes(policy) // policy.backend.page, 1)
    return pages * policy.backend.page * policy.layout.count("rows")


def unquantized_tokens(policy: Policy, sampling: Sampling) -> int | None:
    """The `cache_tokens` of a sampler without int8 that takes no more memory than this one."""
    if not (sampling.int8 and sampling.cache_tokens):
        return sampling.cache_tokens
    narrow, wide, shards = policy.sampler(True), policy.sampler(False), policy.for_sampling.layout.count("rows")
    size = sampling.cache_tokens // shards * token_bytes(narrow) + narrow.copy_bytes - wide.copy_bytes
    return max(size // token_bytes(wide), 1) * shards


def token_bytes(policy: Policy) -> int:
    """What one cached token takes on each device that holds a part of it."""
    layout, total = policy.layout, 0
    for shape in policy.caches:
        heads = shape.stored_heads(layout)
        one = shape.head_width + 4 if policy.int8 else shape.head_width * policy.activation_dtype.itemsize
        total += 2 * heads // layout.count("heads", heads) * one
    return total


def state_bytes(policy: Policy) -> int:
    """What the recurrent layers keep of one sequence, on each device that holds a part of it."""
    return sum(shape.bytes_per_device(policy.layout) for shape in policy.states)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
