"""What the studies share: their command line, the count of warnings, and their tables."""

import argparse
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import mtl_ppl as mtl


def command_line(description: str, seeds: int, *files: str) -> argparse.ArgumentParser:
    """Return a parser with `--seeds` and, for a study of some files, `--data` and `--only`."""

    def holding_the_files(text: str) -> Path:
        for path in (Path(text, file) for file in files):
            if not path.is_file():
                raise argparse.ArgumentTypeError(f"{path} does not exist; --help describes it")
        return Path(text)

    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=count, default=seeds, help=f"runs (default: {seeds})")
    if files:
        parser.add_argument("--data", type=holding_the_files, required=True, metavar="DIR")
        parser.add_argument(
            "--only", nargs="*", metavar="PRIOR", help="fit only the priors whose names start so"
        )
    return parser


def chosen(priors: dict[str, Callable], only: list[str] | None) -> dict[str, Callable]:
    """Return the priors that `--only` names."""
    if only is None:
        return priors
    for start in only:
        if not any(name.startswith(start) for name in priors):
            sys.exit(f"--only {start} matches none of: {'; '.join(priors)}")
    return {name: prior for name, prior in priors.items() if name.startswith(tuple(only))}


def split(
    frame: pd.DataFrame, by: str, size: int | pd.Series, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `size` random rows of each task, and the others. A series gives a size per row."""
    place = frame.sample(frac=1, random_state=rng).groupby(by).cumcount().reindex(frame.index)
    return frame[place < size], frame[place >= size]


def mean_and_error(values: Iterable[float], digits: int = 3, sign: str = "") -> str:
    """Return 'mean ± standard error', or a single value as it is."""
    series = pd.Series(values, dtype=float)
    mean = f"{series.mean(skipna=False):{sign}.{digits}f}"
    return f"{mean} ± {series.sem():.{digits}f}" if len(series) > 1 else mean


def verdict(gains: np.ndarray) -> str:
    """Judge paired gains by a two-sided t test at the 5% level."""
    if len(gains) < 2 or not np.isfinite(gains).all():
        return "undecided"
    if abs(gains.mean()) <= stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains):
        return "level"
    return "better" if gains.mean() > 0 else "worse"


class Results:
    """A score per measure, method and seed, and what went wrong in the fits."""

    def __init__(self) -> None:
        self.scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._converged: dict[str, list[bool]] = defaultdict(list)
        self._warnings: Counter[tuple[str, str]] = Counter()

    def add(self, measure: str, method: str, score: float) -> None:
        self.scores[measure][method].append(float(score))

    @contextmanager
    def watching(self, method: str) -> Iterator[None]:
        """Count a method's warnings, for `show_warnings`."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
        self._warnings.update((method, str(warning.message)) for warning in caught)

    def fit(
        self,
        method: str,
        model: mtl.Model,
        tasks: mtl.Tasks,
        seed: int,
        engine: mtl.EM | None = None,
    ) -> mtl.Fit:
        print(f"Fitting {method}, seed {seed}", file=sys.stderr)
        with self.watching(method):
            fit = model.fit(tasks, engine or mtl.EM(), seed=seed, progress=False)
        self._converged[method].append(fit.converged)
        return fit

    def show(self, measure: str, baselines: Iterable[str] = (), higher: bool = False) -> None:
        """Print a measure, and each method's paired difference from the best of the baselines."""
        if not (scores := pd.DataFrame(self.scores[measure])).size:
            return
        table = {"mean": scores.apply(mean_and_error)}
        if baselines := list(baselines):
            sign = 1 if higher else -1
            best = (sign * scores[baselines].mean()).idxmax()
            gaps = scores.drop(columns=baselines).sub(scores[best], axis=0)
            table[f"minus '{best}'"] = {
                name: mean_and_error(gap, sign="+") for name, gap in gaps.items()
            }
            table["verdict"] = {name: verdict(sign * gap.to_numpy()) for name, gap in gaps.items()}
        print(f"\n{measure} (± standard error, over {len(scores)} runs)")
        print(pd.DataFrame(table, index=scores.columns).to_string(na_rep=""))

    def show_warnings(self) -> None:
        flags = [flag for runs in self._converged.values() for flag in runs]
        print(f"\n{flags.count(False)} of {len(flags)} fits did not converge.")
        for method, runs in self._converged.items():
            if not all(runs):
                print(f"  {method}: {runs.count(False)} of {len(runs)}")
        for (method, message), count in self._warnings.items():
            print(f"Warning from {method}, {count} ×: {message}")
