"""The parts of a model that are code. A file only names them, and `load` is given them again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.sites import Override
from mtl_ppl.storage.distributions import alike
from mtl_ppl.storage.tables import Document
from mtl_ppl.support.messages import listing

T = TypeVar("T")


@dataclass(frozen=True)
class Absent:
    """A part of the model that the file does not hold, because it is code."""

    description: str


@dataclass(frozen=True)
class UserCode:
    """The arguments of `load`. Each method returns the saved part, or the passed one if absent."""

    prior: Prior | None
    likelihood: BaseLikelihood | None
    priors: Mapping[str, Override]
    formula: str | None

    def choose_prior(self, saved: Prior | Absent) -> Prior:
        return _choose(saved, self.prior, "prior=...", lambda a, b: repr(a) == repr(b))

    def choose_likelihood(self, saved: BaseLikelihood | Absent) -> BaseLikelihood:
        return _choose(saved, self.likelihood, "likelihood=...", _is_same_likelihood)

    def choose_overrides(self, saved: Mapping[str, Override | Absent]) -> dict[str, Override]:
        if unknown := self.priors.keys() - saved.keys():
            raise ValueError(f"The saved model was given no prior for {listing(sorted(unknown))}.")
        return {
            name: _choose(override, self.priors.get(name), f"priors={{{name!r}: ...}}", alike)
            for name, override in saved.items()
        }

    def check_formula(self, reader: Document) -> None:
        """A file holds all of its formula, so one that is passed need only be the same."""
        while source := reader.get("inputs") or reader.get("rows"):
            reader = source
        saved = reader.get("formula", "")
        if self.formula is not None and "".join(self.formula.split()) != "".join(saved.split()):
            raise ValueError(
                f"formula=... differs from what the file has, {saved!r}. Leave it out."
            )


def _choose(
    saved: T | Absent, passed: T | None, argument: str, is_same: Callable[[T, T], bool]
) -> T:
    if isinstance(saved, Absent):
        if passed is None:
            raise ValueError(
                f"This fit used {saved.description}, which is code and so is not in the file. "
                f"Pass it again: load(path, {argument})."
            )
        return passed
    if passed is not None and not is_same(saved, passed):
        raise ValueError(f"{argument} differs from what the file has, {saved!r}. Leave it out.")
    return saved


def _is_same_likelihood(saved: BaseLikelihood, passed: BaseLikelihood) -> bool:
    # A saved `Ordinal` lists the levels that it found in the data, and the passed one need not.
    return repr(saved) == repr(passed) or repr(saved).startswith(repr(passed)[:-1] + "levels")
