"""Strategies in which a judge learns together with the policy."""

import collections
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxrl_llm.calls import recorded
from jaxrl_llm.chat import quoted
from jaxrl_llm.data.preparations import extended
from jaxrl_llm.errors import require
from jaxrl_llm.judges import Question, questions
from jaxrl_llm.judges.training_data import ranked_responses
from jaxrl_llm.parts import Model
from jaxrl_llm.rollout import Episode, Role
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.strategies import step_values
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.game import Game
from jaxrl_llm.verifiers.reader import after_thinking
from jaxrl_llm.verifiers.verdicts import read_marks

_VERIFIER = Model("verifier", trained=True)
_SOLVER, _JUDGE, _REVISER = Role("solver"), Role("judge", episodes=False), Role("reviser")
_REVISE = "\n\n{earlier}\n\nCheck this earlier response, and then give your best one."


@recorded
def generate_and_verify(
    tries: int = 4,
    verifier_every: int = 3,
    warm_up: int = 0,
    form: float = 0.8,
    separator: str = "\n",
    max_steps: int = 8,
    model: Model = _VERIFIER,
) -> Strategy:
    """Tango's strategy. The "verifier" marks each of the T steps of the "generator"'s responses, and then the final
    answer.

    A step earns +-1 / T, standardised over all steps of its group, and the note `"process"` sums that from a token's
    step onward. It is 0 if the marks cannot be read. For the first `warm_up` steps and then every `verifier_every`, the
    verifier's `tries` are trained on. One earns 1 if its last mark is the outcome, + `form` if it can be read. Its
    note `"balance"` gives the verdicts on right and on wrong responses the same total weight.
    """
    require(tries >= 2 and verifier_every >= 1, "The verifier needs at least 2 tries, and a turn every 1 step or more.")
    require(max_steps >= 1, f"max_steps must be at least 1, but it is {max_steps}.")
    generator, verifier = Role("generator"), Role("verifier", model, episodes=False)

    @strategy(generator, verifier, notes=("process", "balance"))
    def play(game: Game) -> Groups:
        groups = game.groups(game.starts, scored=True)
        cuts = {x: step_values.step_starts(x, separator, max_steps) for group in groups for x in group}
        asked = {x: _marking(game, x, cuts[x]) for x in cuts}
        learns = game.step < warm_up or game.step % verifier_every == 0
        starts = [game.start(x, verifier, question.prompt()) for x, question in asked.items()]
        replies = dict(zip(asked, game.groups(starts, tries if learns else 1), strict=True))
        marks = {x: [_verdict(asked[x], reply) for reply in own] for x, own in replies.items()}

        def credited(group: list[Episode]) -> list[Episode]:
            earned = {x: (2 * np.array(own[:-1]) - 1) / len(cuts[x]) for x in group if (own := marks[x][0])}
            every = np.concatenate([*earned.values()] or [np.zeros(1)])
            to_go = {x: np.cumsum((own - every.mean())[::-1])[::-1] / (every.std() + 1e-6) for x, own in earned.items()}
            return [step_values.noting_steps(x, cuts[x], process=to_go.get(x, [0] * len(cuts[x]))) for x in group]

        truths = {x: x.outcome >= 1 for x in replies if learns and not math.isnan(x.outcome)}
        counts = collections.Counter(truths.values())
        lessons = [
            [
                reply.noting(balance=[len(truths) / len(counts) / counts[truth]]).rewarded(
                    (own[-1] == truth) + form if own else 0
                )
                for reply, own in zip(replies[x], marks[x], strict=True)
            ]
            for x, truth in truths.items()
        ]
        return [*map(credited, groups), *lessons]

    return play


def _marking(game: Game, episode: Episode, cuts: Sequence[int]) -> Question:
    ends = [*cuts[1:], len(episode.tokens)]
    steps = [game.tokenizer.decode(episode.tokens[start:end]).strip() for start, end in zip(cuts, ends, strict=True)]
    return Question(
        questions.step_marks(episode.example.prompt, steps).material,
        "Is each step of this solution sound, and is its final answer right?",
        f"Yes or No for each of the {len(steps)} steps and then for the answer, with commas between",
        lambda reply: read_marks(reply, len(steps) + 1),
    )


@recorded
def solve_judge_revise() -> Strategy:
    """SPARK's strategy. The "solver"'s scored groups give the same model three more tasks, each with a group of its
    own.

    As the "judge" it says whether one response is right, and in a mixed group which of a right and a wrong one is
    better; it earns 1 for the truth. The first kind takes right and wrong responses in turn, where a group has them.
    As the "reviser" it sees a response, a wrong one if there is one, and earns the run's reward. In evaluation it
    answers, judges that, and revises if it says No.
    """

    def revising(game: Game, x: Episode) -> Episode:
        return game.start(x, _REVISER, extended(x.source.prompt, _REVISE.format(earlier=quoted("response", _said(x)))))

    def answer(game: Game) -> list[Episode]:
        firsts = game.play(game.starts)
        asked = [questions.correctness(x.example.prompt, _said(x)) for x in firsts]
        doubted = [x for x, own in zip(firsts, _ask(game, _JUDGE, firsts, asked), strict=True) if own == [0.0]]
        revised = dict(zip(doubted, game.play([revising(game, x) for x in doubted]), strict=True))
        return [revised.get(x, x) for x in firsts]

    @strategy(_SOLVER, _JUDGE, _REVISER, answer=answer)
    def play(game: Game) -> Groups:
        groups, cases, earlier = game.groups(game.starts, scored=True), list[tuple[Episode, Question, float]](), []
        for number, group in enumerate(groups):
            right, wrong = ([x for x in group if test(x.outcome)] for test in (lambda c: c >= 1, lambda c: c < 1))
            if not (right or wrong):
                continue
            x = game.random.choice((right or wrong) if (number + game.step) % 2 else (wrong or right))
            cases.append((x, questions.correctness(x.example.prompt, _said(x)), float(x in right)))
            if right and wrong:
                first, second = game.random.sample([game.random.choice(right), game.random.choice(wrong)], 2)
                cases.append((x, questions.comparison(x.example.prompt, _said(first), _said(second)), first in right))
            earlier.append(game.random.choice(wrong or right))
        judged = game.groups([game.start(x, _JUDGE, question.prompt()) for x, question, _ in cases])
        lessons = [
            [x.rewarded(_verdict(question, x) == [truth]) for x in own]
            for own, (_, question, truth) in zip(judged, cases, strict=True)
        ]
        return [*groups, *lessons, *game.groups([revising(game, x) for x in earlier])]

    return play


@recorded
def play_and_referee(warm_up: int = 0) -> Strategy:
    """URPO's, for rows of three kinds.

    A row with responses of different rewards is ranked by the "referee", which earns `kendall_tau`, or -1 if its
    ranking cannot be read. On one with an answer, the "player" earns the run's reward. On one with neither it earns
    1 - rank / (G - 1) by the referee's ranking of its group, and is unscored if there is none. Those rows are passed
    over in the first `warm_up` steps.
    """
    player, referee = Role("player"), Role("referee", episodes=False)

    @strategy(player, referee, group_size=2)
    def play(game: Game) -> Groups:
        def shuffled(items: Sequence) -> list:
            return game.random.sample(items, len(items))

        given = {x: ranked_responses(x.example) for x in game.starts}
        shown = {x: shuffled(own) for x, (_, own) in given.items() if len({reward for _, reward in own}) > 1}
        asked = {x: questions.ranking(given[x][0], [text for text, _ in own]) for x, own in shown.items()}
        rankings = game.groups([game.start(x, referee, question.prompt()) for x, question in asked.items()])
        lessons = [
            [
                y.rewarded(kendall_tau(own, [r for _, r in shown[x]]) if (own := _verdict(asked[x], y)) else -1)
                for y in ys
            ]
            for x, ys in zip(asked, rankings, strict=True)
        ]

        others = [x for x in game.starts if x.example.answer is not None or (x not in shown and game.step >= warm_up)]
        groups = game.groups(others)
        rivals = [shuffled(group) for group in groups if group[0].example.answer is None]
        own_questions = [questions.ranking(group[0].example.prompt, list(map(_said, group))) for group in rivals]
        ranked = [
            [x.rewarded(1 - ranks[n] / (len(group) - 1) if ranks else math.nan) for n, x in enumerate(group)]
            for group, ranks in zip(rivals, _ask(game, referee, [x[0] for x in rivals], own_questions), strict=True)
        ]
        return [*(group for group in groups if group[0].example.answer is not None), *ranked, *lessons]

    return play


def kendall_tau(ranks: Sequence[float], rewards: Sequence[float]) -> float:
    """(The pairs that `ranks` puts in order - the others) / all, among those that differ in reward. Rank 0 is best."""
    pairs = itertools.combinations(zip(ranks, rewards, strict=True), 2)
    return float(np.mean([np.sign((b - a) * (r - s)) for (a, r), (b, s) in pairs if r != s]))


def _ask(game: Game, role: Role, origins: Sequence[Episode], asked: Sequence[Question]) -> list[list[float] | None]:
    replies = game.play([game.start(x, role, question.prompt()) for x, question in zip(origins, asked, strict=True)])
    return list(map(_verdict, asked, replies))


def _verdict(question: Question, reply: Episode) -> list[float] | None:
    return question.read(reply.text)


def _said(episode: Episode) -> str:
    return after_thinking(episode.text).strip()
