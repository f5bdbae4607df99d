"""The posterior mode of the coefficients, with the variances held."""

from dataclasses import KW_ONLY, dataclass

from mtl_ppl.inference.engine import Engine, Problem, Run
from mtl_ppl.messages import require_whole


@dataclass(frozen=True)
class MAP(Engine):
    """A point estimate, with exact zeros under Laplace priors (Zhang 2006, 4.2 and 5.2).

    Args:
        max_steps: The most iterations, after which the fit warns.
        tolerance: The change in the log density, in nats per row, that counts as none.
    """

    _: KW_ONLY
    max_steps: int = 5000
    tolerance: float = 1e-11

    def __post_init__(self) -> None:
        require_whole("max_steps", self.max_steps, 1)
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must not be negative, but is {self.tolerance!r}.")

    def _run(self, problem: Problem, seed: int, progress: bool | None) -> Run:
        raise NotImplementedError("MAP() does not fit dense data yet.")
