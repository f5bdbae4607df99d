"""W1 to W7 against every installed peer, as a table and a plot."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import numpy as np
import pandas as pd
from timing import Library, Timing, time_calls
from workloads import W7, WORKLOADS, Selection

OURS = "mtl_ppl"
_MIXED = ("mixedlm", "lme4", "glmmTMB")
_LASSOS = ("scikit-learn", "scikit-learn, tol=1e-6", "skglm")
# Scoring a logistic estimate takes longer than making it.
_SCORED_SEEDS = 3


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
}


def run(name: str, race: Race, peers: list[str], repeats: int, limit: float) -> pd.DataFrame:
    """Return a row for us, and one for each of these peers that can fit the workload."""
    libraries = {OURS: race.ours} | {p: contenders.PEERS[p] for p in race.peers if p in peers}
    timings: dict[str, Timing] = {}
    for library, fit in libraries.items():
        timings[library] = own = time_calls(fit, race.workload, repeats, limit)
        print(name, library, np.round(own.seconds, 3), own.failure, file=sys.stderr)
    if failure := timings[OURS].failure:
        sys.exit(f"Our own fit of {name}: {failure}.")

    def scores(timing: Timing) -> np.ndarray:
        estimates = enumerate(timing.estimates[:_SCORED_SEEDS])
        return np.array([race.workload.score(race.workload.simulate(s), e) for s, e in estimates])

    ours, rows = scores(timings[OURS]), []
    for library, timing in timings.items():
        leads = [] if library == OURS else ours[: len(timing.seconds)] - scores(timing)
        lead = min(leads, default=np.nan)
        rows.append(
            (name, library, timing.repeat, timing.first, timing.peak_gb, lead, timing.failure)
        )
    columns = ["workload", "library", "repeat", "first", "peak_gb", "lead", "failure"]
    results = pd.DataFrame(rows, columns=columns)
    return results.assign(**{f"{c}_ratio": results[c] / results[c][0] for c in ("repeat", "first")})


def table(results: pd.DataFrame) -> list[list[str]]:
    def figure(value: float, pattern: str) -> str:
        return "" if np.isnan(value) else pattern.format(float(f"{value:.3g}"))

    rows = [["", "Library", "Repeat call", "Our lead", "First call", "Our lead", "Peak memory"]]
    rows[0].append("Our objective's least lead")
    for own in results.itertuples():
        is_ours, ratio = own.library == OURS, "" if own.library == OURS else "{:.2g}×"
        rows.append(
            [
                f"**{own.workload}**" if is_ours else "",
                f"**{own.library}**" if is_ours else own.library,
                figure(own.repeat, "{:g} s") or own.failure,
                figure(own.repeat_ratio, "{:.0f}×" if own.repeat_ratio >= 10 else ratio),
                figure(own.first, "{:g} s") or own.failure,
                figure(own.first_ratio, "{:.0f}×" if own.first_ratio >= 10 else ratio),
                figure(own.peak_gb, "{:.2f} GB"),
                figure(own.lead, "{:+.3g}" if abs(own.lead) > 1 else "{:+.1g}"),
            ]
        )
    return rows


def plot(results: pd.DataFrame, path: Path) -> None:
    """Draw each library's times on a row of its own."""
    from matplotlib.figure import Figure

    place = np.arange(len(results)) + 0.7 * pd.factorize(results["workload"])[0]
    is_ours = (results["library"] == OURS).to_numpy()
    figure = Figure(figsize=(8, 1 + 0.19 * place[-1]), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for ax, call in zip(panels, ("repeat", "first"), strict=True):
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
        ax.set(title=f"{call.capitalize()} call", xlabel="seconds (log scale)")
        ax.grid(axis="x", alpha=0.3)
        ax.spines[["top", "right"]].set_visible(False)
    names = np.where(is_ours, results["workload"] + ":  ", "") + results["library"]
    panels[0].set_yticks(place, names, size=8)
    panels[0].set_ylim(place[-1] + 1, -1)
    figure.savefig(path, dpi=110)
