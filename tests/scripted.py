"""A policy that says what a script tells it to. Only the decode slots are replaced: all else is the real thing."""

import collections
import functools
import json
import math
import string
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import tokenizers

import jaxrl_llm as jrl
from jaxrl_llm.rollout import Episodes
from jaxrl_llm.rollout.slots import CHUNK
from jaxrl_llm.strategies.runner import StrategyRunner, numbered
from tests import tiny

LETTERS = [*tiny.SPECIAL, *string.printable]


@functools.cache
def policy():
    """It has a token for each character, no chat template, and no weights."""
    with tempfile.TemporaryDirectory() as name:
        folder = tiny.write_model(Path(name), vocab_size=len(LETTERS), num_hidden_layers=1)
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
        ids = {token: index for index, token in enumerate(LETTERS)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
        tokenizer.add_special_tokens(tiny.SPECIAL)
        tokenizer.decoder = tokenizers.decoders.Fuse()
        tokenizer.save(str(folder / "tokenizer.json"))
        return jrl.models.load_policy(folder, mesh=jrl.parallel.make_mesh(devices=jax.devices()[:1]))


class Slots:
    """`script(context, number)` is what the `number`th branch of a context says next, before a stop token.

    It may be a dictionary from characters to probabilities instead, for one token.
    """

    def __init__(self, real, script):
        self.policy, self.sampling, self.script = real.policy, real.sampling, script

    def start(self, params, prompts, contexts, sizes):
        self.fed, self.plans = collections.defaultdict(list), {}
        pages = [row[: length - 1].tolist() for row, length in zip(prompts.tokens, prompts.length, strict=True)]
        return None, pages, None

    def extend(self, weights, pages, contexts, seats, slots, tokens, length, view, sizes):
        self.fed[seats.response[slots[0]]][seats.cached[slots[0]] :] = tokens[0, : length[0]].tolist()
        return pages

    def sample(self, weights, pages, contexts, seats, draws, sizes, reach, alternatives):
        shape = len(seats.active), CHUNK
        found = [np.zeros(x, kind) for x in (shape, (*shape, alternatives)) for kind in (int, float)]
        for slot in np.flatnonzero(seats.active):
            number, token = seats.response[slot], int(seats.token[slot])
            page, fed = number // self.sampling.group_size, self.fed[number]
            del fed[seats.cached[slot] :]
            for index in range(CHUNK):
                fed.append(token)
                best = sorted(self._chances(tuple(pages[page] + fed), number).items(), key=lambda item: -item[1])
                ids, logprobs = zip(*((LETTERS.index(x), math.log(p)) for x, p in best), *[(0, -30)] * 16, strict=True)
                for array, value in zip(
                    found, (ids[0], logprobs[0], ids[:alternatives], logprobs[:alternatives]), strict=True
                ):
                    array[slot, index] = value
                token = ids[0]
        return pages, *found[:2], np.zeros(shape), *found[2:]

    def _chances(self, tokens, number):
        branch = number % self.sampling.group_size
        plan = self.plans.get((tokens, number)) or self.script(self.policy.tokenizer.decode(tokens), branch)
        if isinstance(plan, dict):
            return plan
        first, *rest = [*plan, "</s>"] if isinstance(plan, str) else plan
        self.plans[(*tokens, LETTERS.index(first)), number] = rest or ["</s>"]
        return {first: 0.5}


def play(algorithm, script, rows, reward, group_size=2, limit=400, step=0, memory=None, answers=False):
    """One step's `Played`, its batch before any transform, and the episodes as text."""
    tokenizer, sampling = policy().tokenizer, jrl.Sampling(group_size, limit)
    rows, episodes = jrl.data.to_examples(rows), algorithm.episodes
    rows = algorithm.examples(rows, [])[0] if algorithm.examples else rows
    dataset = jrl.data.Dataset(
        tokenizer, episodes.environment.prompted(rows) if isinstance(episodes, Episodes) else rows
    )
    policies = collections.defaultdict(policy, policy=policy())
    director = StrategyRunner(policies, algorithm.strategy, episodes, sampling, reward, jrl.data.Formatting(), answers)
    for player in director._players.values():
        player._slots = Slots(player._slots, script)

    def score(rollout, examples):
        return reward.all_values(reward.device_values(rollout), numbered(rollout), tokenizer, examples)

    prompts, weights = dataset.batch(range(len(rows))), collections.defaultdict(dict)
    played = director(weights, prompts, dataset.examples, jax.random.key(0), score, step, memory)
    rollout = played.rollout
    step = jrl.train.Step(None, algorithm, reward, None, sampling)
    batch = jax.device_get(replace(jax.jit(step.batch)(rollout, played.values), step=0))
    roles, texts = rollout.extras.get("roles", {}), jrl.rollout.completions(tokenizer, rollout)
    listed = [
        dict(
            at=(b, g),
            role=next((name for name, marks in roles.items() if marks[b, g]), "agent"),
            prompt=tokenizer.decode(rollout.prompts.tokens[b, : rollout.prompts.length[b]]),
            text=texts[b][g],
            reward=round(float(batch.reward.value[b, g]), 5) if batch.reward.valid[b, g] else None,
        )
        for b, g in np.argwhere(rollout.valid).tolist()
    ]
    return played, batch, listed


def of(listed, role, *keys):
    return [x[keys[0]] if len(keys) == 1 else tuple(x[key] for key in keys) for x in listed if x["role"] == role]


def says(word):
    """A reward of 1 for a response that has `word`."""
    return jrl.rewards.each(lambda completion: float(word in completion), "says")
