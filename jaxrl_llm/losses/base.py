"""A loss, with what it tells the update about itself."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from jax import Array
from jaxtyping import Bool, Float

from jaxrl_llm import masked
from jaxrl_llm.calls import recorded
from jaxrl_llm.extras import check_unreserved
from jaxrl_llm.parts import Coefficient, Part, Transform, coefficient, traits
from jaxrl_llm.readouts import logprobs
from jaxrl_llm.types import Advantage, Batch, Metrics, Readout

Outputs: TypeAlias = Mapping[str, Float[Array, "B G T ..."]]
"""What a loss gets from the models: readouts by name, such as `"logprobs"`, which are 0 outside `batch.mask`."""

Result: TypeAlias = tuple[Float[Array, ""], Metrics]
LossFunction: TypeAlias = Callable[[Outputs, Batch], Result]

NEEDS_ADVANTAGES = {traits.ADVANTAGES: "its loss is built on them. Give it an `advantage`."}


def has_tokens(batch: Batch) -> Bool[Array, "B G"]:
    return batch.mask.any(axis=-1)


@dataclass(frozen=True, eq=False)
class Loss(Part):
    """A function `loss(outputs, batch) -> (scalar, metrics)` of the whole batch, with what it declares about itself.
    Losses add, and scale by `*`.

    The defaults are right for any function, so a plain one can stand wherever a `Loss` is asked for.
    """

    role: str = "loss"
    relevant: Callable[[Batch], Bool[Array, "B G"]] = has_tokens
    """The responses whose outputs can change the loss. The model is not run on the others."""
    uses_advantages: bool = True
    uses_policy: bool = True
    """If not, `outputs` lacks `"logprobs"`, and only the other models that it reads are run and trained."""
    addends: "tuple[Loss, ...]" = ()
    """If it is known to be a sum."""

    @property
    def terms(self) -> "tuple[Loss, ...]":
        return self.addends or (self,)

    def terms_where(self, wanted: "Callable[[Loss], bool]") -> "Loss | None":
        """The sum of those terms, if there are any."""
        found = list(filter(wanted, self.terms))
        return self if len(found) == len(self.terms) else functools.reduce(operator.add, found) if found else None

    @property
    def outputs(self) -> dict[str, Readout]:
        """All that it is given."""
        return {"logprobs": logprobs, **self.readouts} if self.uses_policy else dict(self.readouts)

    @recorded
    def __add__(self, addend: LossFunction) -> "Loss":
        other = Loss.of(addend, "loss")

        def total(outputs: Outputs, batch: Batch) -> Result:
            (first, metrics), (second, more) = self(outputs, batch), other(outputs, batch)
            return first + second, more | metrics

        return Loss.using(
            self,
            other,
            separable=True,
            relevant=lambda batch: self.relevant(batch) | other.relevant(batch),
            uses_advantages=self.uses_advantages or other.uses_advantages,
            uses_policy=self.uses_policy or other.uses_policy,
            addends=(*self.terms, *other.terms),
        )(total)

    __radd__ = __add__

    @recorded
    def __mul__(self, factor: Coefficient) -> "Loss":
        scale = coefficient(factor)

        def scaled(outputs: Outputs, batch: Batch) -> Result:
            value, metrics = self(outputs, batch)
            return scale(batch) * value, metrics

        own = dict(relevant=self.relevant, uses_advantages=self.uses_advantages, uses_policy=self.uses_policy)
        return Loss.using(self, scale, separable=True, addends=tuple(x * scale for x in self.addends), **own)(scaled)

    __rmul__ = __mul__

    @recorded
    def __sub__(self, other: LossFunction) -> "Loss":
        return self + Loss.of(other, "loss") * -1.0

    @recorded
    def seeing(self, view: Callable[[Batch], Batch], *components: Any) -> Self:
        addends = tuple(x.seeing(view, *components) for x in self.addends)
        return replace(
            super().seeing(view, *components), relevant=lambda batch: self.relevant(view(batch)), addends=addends
        )

    @recorded
    def with_advantage(self, name: str, advantage: Advantage) -> "Loss":
        """This loss on an advantage of its own, which is kept in `batch.extras[name]`."""
        check_unreserved(name, "An advantage")

        @Transform.using(advantage)
        def estimate(batch: Batch) -> Batch:
            return replace(batch, extras=batch.extras | {name: masked.per_token(advantage(batch), batch.mask)})

        term = self.seeing(lambda batch: replace(batch, advantages=batch.note(name)))
        requires = {trait: why for trait, why in term.requires.items() if trait != traits.ADVANTAGES}
        return replace(term, transforms=(estimate, *term.transforms), requires=requires, uses_advantages=False)


def term(*components: Any, uses_advantages: bool = False, **declarations: Any) -> Callable[[LossFunction], Loss]:
    """Declares a built-in loss."""
    requires = declarations.pop("requires", {}) | (NEEDS_ADVANTAGES if uses_advantages else {})
    return Loss.using(*components, requires=requires, uses_advantages=uses_advantages, **declarations)
