"""The models that an algorithm uses, by name."""

from dataclasses import dataclass

from jaxrl_llm.errors import require
from jaxrl_llm.parts.heads import ScoreHead


@dataclass(frozen=True)
class Model:
    """Describes one of a run's models, such as the reference or a critic. Unless it is given weights of its own, it
    starts as a copy of the policy and shares its frozen weights.
    """

    name: str
    trained: bool = False
    value_head: bool = False
    rate: float = 1.0
    """Its learning rate, as a multiple of the policy's."""
    blend: float = 1.0
    """Below 1, it starts this far along the line from the policy's weights to those it is given."""
    scores: ScoreHead | None = None
    """With one it is a reward model."""
    source: str = ""
    """The hub id or folder that its weights are given by."""

    def __post_init__(self) -> None:
        require(self.name.isidentifier(), f"A model's name must be one word, not '{self.name}'.")
        require(self.rate >= 0, f"The rate of the model '{self.name}' must be 0 or more, but it is {self.rate}.")
        require(0 <= self.blend <= 1, f"The blend of '{self.name}' must be from 0 to 1, but it is {self.blend}.")
        require(not (self.value_head and self.scores), f"'{self.name}' can have a value head or scores, but not both.")


POLICY = Model("policy", trained=True)
"""The model that samples and is trained."""
REFERENCE = Model("reference")
"""The frozen model that a KL penalty or DPO compares the policy with. By default it is the policy at the start."""
TEACHER = Model("teacher")
"""The frozen model that distillation imitates."""
CRITIC = Model("critic", trained=True, value_head=True)
"""A trained model with a value head, for PPO with a separate critic."""
REWARD_MODEL = Model("reward_model", scores=ScoreHead())
"""The model that scores whole responses."""
PRM = Model("prm", scores=ScoreHead())
"""The process reward model, which scores each step of a response."""
IMPLICIT_PRM = Model("implicit_prm")
"""The language model whose log-ratio to the reference serves as a reward for each token."""
