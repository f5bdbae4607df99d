"""W1 to W8 against every installed peer, as a table and a plot."""

import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import numpy as np
import pandas as pd
from timing import Library, Timing, time_calls
from workloads import W7, WORKLOADS, Crossed, Selection

OURS = "mtl_ppl"
_MIXED = ("glmm", "mixedlm", "lme4", "glmmTMB")
_LASSOS = ("scikit-learn", "scikit-learn, tol=1e-6", "skglm")
# Scoring a logistic estimate takes longer than making it.
_SCORED_SEEDS = 3
# A first call that takes less than this many seconds is the median of so many processes.
_QUICK, _PROCESSES = 5.0, 3
_CALLS = {"repeat": "Repeat call", "first": "First call", "later": "Later process"}


class Race(NamedTuple):
    workload: Any
    peers: tuple[str, ...]
    ours: Library = contenders.mtl_ppl


RACES = {
    **{name: Race(WORKLOADS[name], (*_MIXED, "statsmodels")) for name in ("W1", "W2", "W3")},
    "W4": Race(WORKLOADS["W4"], _MIXED),
    "W5": Race(WORKLOADS["W5"], ("gpboost", *_MIXED)),
    "W6 at 0.1": Race(Selection(0.1), _LASSOS, contenders.joint_sparse),
    "W6 at 0.02": Race(Selection(0.02), _LASSOS, contenders.joint_sparse),
    "W7": Race(W7, ("flexmix",)),
    "W8": Race(Crossed(), _MIXED),
}


class Measured(NamedTuple):
    timing: Timing
    first: float  # with nothing on disk
    later: float  # a first call in a later process


def measure(library: Library, workload: Any, repeats: int, limit: float, is_ours: bool) -> Measured:
    """Time a library. Only ours leaves anything on disk that a later process could use."""
    timings, later = [], []
    while len(timings) < min(repeats, _PROCESSES) and (not timings or timings[0].first < _QUICK):
        with tempfile.TemporaryDirectory() as cache:
            timings.append(time_calls(library, workload, 0 if timings else repeats, limit, cache))
            later.append(time_calls(library, workload, 0, limit, cache) if is_ours else timings[-1])
    return Measured(timings[0], *(np.median([x.first for x in own]) for own in (timings, later)))


def run(name: str, race: Race, peers: list[str], repeats: int, limit: float) -> pd.DataFrame:
    """Return a row for us, and then one for each peer that can fit the workload, fastest first."""
    libraries = {OURS: race.ours} | {p: contenders.PEERS[p] for p in race.peers if p in peers}
    measured: dict[str, Measured] = {}
    for library, fit in libraries.items():
        own = measured[library] = measure(fit, race.workload, repeats, limit, library == OURS)
        print(name, library, np.round(own.timing.seconds, 3), own.timing.failure, file=sys.stderr)
    if failure := measured[OURS].timing.failure:
        sys.exit(f"Our own fit of {name}: {failure}.")

    def scores(timing: Timing) -> np.ndarray:
        estimates = enumerate(timing.estimates[:_SCORED_SEEDS])
        return np.array([race.workload.score(race.workload.simulate(s), e) for s, e in estimates])

    ours, rows = scores(measured[OURS].timing), []
    for library, (timing, first, later) in measured.items():
        leads = [] if library == OURS else ours[: len(timing.seconds)] - scores(timing)
        rows.append(
            {
                "workload": name,
                "library": library,
                "repeat": timing.repeat,
                "least": min(timing.seconds[1:], default=np.nan),
                "most": max(timing.seconds[1:], default=np.nan),
                "first": first,
                "later": later,
                "peak_gb": timing.peak_gb,
                "lead": min(leads, default=np.nan),
                "failure": timing.failure,
            }
        )
    results = pd.DataFrame(rows)
    results = results.assign(**{f"{c}_ratio": results[c] / results[c][0] for c in _CALLS})
    return pd.concat([results[:1], results[1:].sort_values("repeat", kind="stable")])


def table(results: pd.DataFrame) -> list[list[str]]:
    def figure(value: float, pattern: str, digits: int = 2) -> str:
        return "" if np.isnan(value) else pattern.format(float(f"{value:.{digits}g}"))

    rows = [["", "Library", "Repeat call (range)", "Our lead", "First call", "Our lead"]]
    rows[0] += ["Later process", "Our lead", "Peak memory", "Our objective's least lead"]
    for own in results.to_dict("records"):
        is_ours = own["library"] == OURS
        row = [f"**{own['workload']}**", f"**{OURS}**"] if is_ours else ["", own["library"]]
        for call in _CALLS:
            seconds = figure(own[call], "{:g} s")
            if call == "repeat" and own["least"] < own["most"]:
                seconds += f" ({figure(own['least'], '{:g}')} to {figure(own['most'], '{:g}')})"
            row.append(seconds or own["failure"] * (call == "repeat"))
            row.append("" if is_ours else figure(own[f"{call}_ratio"], "{:g}×"))
        row.append(figure(own["peak_gb"], "{:.2f} GB"))
        row.append(figure(own["lead"], "{:+.3g}" if abs(own["lead"]) > 1 else "{:+.1g}", 3))
        rows.append(row)
    return rows


def plot(results: pd.DataFrame, path: Path) -> None:
    """Draw each library's times on a row of its own."""
    from matplotlib.figure import Figure

    place = np.arange(len(results)) + 0.7 * pd.factorize(results["workload"])[0]
    is_ours = (results["library"] == OURS).to_numpy()
    figure = Figure(figsize=(9, 1 + 0.19 * place[-1]), layout="constrained")
    panels = figure.subplots(1, len(_CALLS), sharex=True, sharey=True)
    for ax, call in zip(panels, _CALLS, strict=True):
        ax.barh(place, results[call], color=np.where(is_ours, "tab:blue", "0.75"), log=True)
        for y, own in zip(place, results.to_dict("records"), strict=True):
            if np.isnan(own[call]):
                ax.text(
                    0.01,
                    y,
                    own["failure"],
                    transform=ax.get_yaxis_transform(),
                    size=7,
                    va="center",
                    color="0.4",
                )
        ax.set(title=_CALLS[call], xlabel="seconds (log scale)")
        ax.grid(axis="x", alpha=0.3)
        ax.spines[["top", "right"]].set_visible(False)
    names = np.where(is_ours, results["workload"] + ":  ", "") + results["library"]
    panels[0].set_yticks(place, names, size=8)
    panels[0].set_ylim(place[-1] + 1, -1)
    figure.savefig(path, dpi=110)
