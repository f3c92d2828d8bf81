"""One stage of a run, from its config to its `Loop`."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl_llm import models
from jaxrl_llm.checkpoints import RunDirectory
from jaxrl_llm.data import Dataset, Example
from jaxrl_llm.data.contexts import reference_shown
from jaxrl_llm.errors import require
from jaxrl_llm.evaluate import Evaluation, Evaluator, leaked
from jaxrl_llm.evaluate.accuracy import RESPONSES_AT_ONCE
from jaxrl_llm.launch import parts
from jaxrl_llm.launch.algorithms import make_algorithm
from jaxrl_llm.launch.casting import Cast, places_for, with_rewards
from jaxrl_llm.launch.rewarding import make_task, reward_makers
from jaxrl_llm.launch.sizing import Sizing
from jaxrl_llm.launch.sources import Sources
from jaxrl_llm.launch.stages import Stage, naming
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.parts import REFERENCE, traits
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.rewards import Reward
from jaxrl_llm.rollout import Environment, demonstrated
from jaxrl_llm.train import Step, TrainState, make_step
from jaxrl_llm.train.loop import Loop, Watcher
from jaxrl_llm.train.validation import Validator

_log = logging.getLogger(__name__)


class Assembled(NamedTuple):
    """A stage with its model and data, whose sizes are still open."""

    workload: Workload
    dataset: Dataset
    make_evaluator: Callable[[Step], Callable[[TrainState], Evaluation]] | None
    inherited: tuple[str, ...]


class Draft:
    """The parts of a stage that need neither the run's directory nor its model."""

    def __init__(self, stage: Stage, profile: bool) -> None:
        self.stage, config = stage, stage.config
        with naming(stage):
            self.algorithm, self.optimizer = make_algorithm(config), parts.make_optimizer(config)
            self.schedule, self.sampling = (
                parts.make_schedule(stage, profile),
                parts.make_sampling(config, self.algorithm),
            )
            self.formatting, self.microbatching = parts.make_formatting(config), parts.make_microbatching(config)
            self.eval_sampling = dataclasses.replace(
                self.sampling, group_size=1, temperature=config.eval_temperature, replay_cutoff=False
            )
            task = make_task(config)
            self.make_reward, self.make_eval_reward = reward_makers(config, task)
            reward, judge = self.make_reward(), self.make_eval_reward()
            needs_answers = reward.needs_answers and self.algorithm.samples
            if self.algorithm.objective.uses_policy:
                self.sources = Sources.read(config, task, needs_answers, judge.needs_answers)
            else:
                self.sources = Sources.read(config, task, needs_answers, needs_answers)
            self.algorithm = with_rewards(self.algorithm, reward, judge)

    def complete(self, policy: models.Policy, cast: Cast, held_out: int) -> Assembled:
        with naming(self.stage):
            config = self.stage.config
            reward, judge = self.make_reward(policy.tokenizer), self.make_eval_reward(policy.tokenizer)
            algorithm = with_rewards(cast.algorithm, reward, judge)
            sampler, places = parts.make_places(config, policy.mesh)
            settings = self.optimizer, self.sampling, self.microbatching
            step = make_step(policy, algorithm, reward, *settings, None, self.formatting, places_for(algorithm, places))
            if (
                config.staleness
                and algorithm.samples
                and algorithm.objective.uses_advantages
                and traits.CORRECTED not in algorithm.declared.traits
            ):
                _log.warning(
                    "Nothing corrects for the staleness, which biases the gradient. Set algorithm.importance_cap=2."
                )
            for name, model in algorithm.other_models.items():
                if not model.source and name not in (REFERENCE.name, *cast.inherited):
                    _log.info(
                        "The model '%s' starts as a copy of the policy. Set models.%s to load another.", name, name
                    )
            training, evaluation = self.sources.split(config, held_out)
            if config.data.eval_path:
                leaked(evaluation, training)
            if algorithm.examples:
                training, evaluation = algorithm.examples(training, evaluation)
            if episodes := algorithm.episodes:
                if not algorithm.samples:
                    training = demonstrated(episodes, policy.tokenizer, training, self.formatting)
                if isinstance(episodes.environment, Environment):
                    training = episodes.environment.prompted(training) if algorithm.samples else training
                    evaluation = episodes.environment.prompted(evaluation)
            for name, text in step.references.items():
                training, evaluation = reference_shown(text, name, algorithm.reads_stored)(training, evaluation)
            dataset = Dataset(policy.tokenizer, training, self.formatting, algorithm.reads_stored)
            self._check_sizes(policy, dataset)
            if algorithm.samples:
                reward.check(training)
            judge = judge if algorithm.objective.uses_policy else reward
            if evaluation and (algorithm.samples or algorithm.objective.uses_policy):
                judge.check(evaluation)
            batch = dataset.batch(dataset.indices(0, config.prompts_per_step, bundle=config.data.bundle))
            evaluated = min(len(evaluation), RESPONSES_AT_ONCE) * algorithm.objective.uses_policy
            workload = Workload(step, batch, evaluated, config.staleness * algorithm.samples, sampler)
            make_evaluator = functools.partial(self._evaluator, judge, evaluation) if evaluation else None
            return Assembled(workload, dataset, make_evaluator, cast.inherited)

    def loop(self, assembled: Assembled, sizing: Sizing, directory: RunDirectory, watcher: Watcher) -> Loop:
        with naming(self.stage):
            workload, dataset, make_evaluator, inherited = assembled
            step = sizing.sized(self.stage.config, workload)
            evaluator = make_evaluator(step) if make_evaluator else None
            return Loop(step, dataset, self.schedule, directory, evaluator, watcher, inherited, workload.sampler_mesh)

    def _evaluator(self, judge: Reward, examples: Sequence[Example], step: Step) -> Callable[[TrainState], Evaluation]:
        config, algorithm = self.stage.config, step.algorithm
        if not algorithm.objective.uses_policy:
            held = Dataset(step.policy.tokenizer, examples, self.formatting, algorithm.reads_stored)
            return Validator(step, held, config.prompts_per_step)
        held, values = (
            Dataset(step.policy.tokenizer, examples, self.formatting),
            functools.partial(step.device_values, judge),
        )
        playing: dict[str, Any] = dict(episodes=algorithm.episodes, strategy=algorithm.strategy, models=step.policies)
        playing |= dict(formatting=self.formatting, device_values=values)
        sampling = dataclasses.replace(self.eval_sampling, cache_tokens=step.sampling.cache_tokens)
        evaluator = Evaluator(step.policy, judge, held, sampling, config.seed, **playing)
        return lambda state: evaluator(state.params, step.weights(step.here(state, judge.model_names)))

    def _check_sizes(self, policy: models.Policy, dataset: Dataset) -> None:
        config, algorithm = self.stage.config, self.algorithm
        self.sampling.check(policy.tokenizer.vocab_size)
        dataset.indices(0, config.prompts_per_step, bundle=config.data.bundle)
        require(
            config.data.bundle == 1 or not config.data.drop_long_rows,
            "Dropping rows would break data.bundle up. Raise the limits instead.",
        )
        fewest = algorithm.declared.group_size
        require(
            algorithm.samples or dataset.most_responses >= fewest,
            f"The recipe '{config.recipe}' compares a row's responses, but no row has {fewest}. "
            "Give 'chosen' and 'rejected', or 'responses' and 'rewards'.",
        )
        response = max(algorithm.samples * config.max_new_tokens, algorithm.reads_stored * dataset.response_width)
        self.microbatching.chosen(policy, config.prompts_per_step, config.group_size, dataset.width, response)
        assert isinstance(policy.network, Decoder)
        longest, limit = dataset.longest + response, policy.network.config.max_positions
        if longest > limit:
            _log.warning("A prompt and its response can have %d tokens, but the model was made for %d.", longest, limit)
