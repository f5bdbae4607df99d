"""Forecast the next block of a drifting stream: electricity prices by day, and rain by 30 days.

Each run fits 100 blocks, then forecasts the next 25 one at a time, seeing each block's labels
only after its forecast. The baselines are refitted at every block; the priors `adapt`, and so
keep their shared quantities. The runs are spread evenly, and no block is forecast twice.

"Repeat the previous label" is no forecast of a block, since it sees every label but the current
one. It is shown because it is the usual yardstick for the electricity data.

The electricity data is from Harries (1999) and Gama et al. (2004); the weather data is from NOAA,
as prepared by Elwell and Polikar (2011). Save them in time order, as CSV files with a header:

    DIR/electricity/elec2.csv.gz      with the columns day, period, nswprice, nswdemand,
                                      vicprice, vicdemand, transfer and up (0 or 1)
    DIR/noaa_weather/weather.csv.gz   with the columns t (the day), x1 to x8 and rain (0 or 1)
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from forgetting import BASELINES, forecasts
from sklearn.metrics import log_loss
from study import Results, chosen, command_line

import mtl_ppl as mtl

ELECTRICITY, WEATHER = "electricity/elec2.csv.gz", "noaa_weather/weather.csv.gz"
HISTORY, DAYS_PER_BLOCK = 100, 30
PRIORS = {
    "Noisy()": mtl.Noisy(),
    "Evolving()": mtl.Evolving(),
    "Evolving(reverting=True)": mtl.Evolving(reverting=True),
    "Evolving(rank=2)": mtl.Evolving(rank=2),
}


def electricity(data: Path) -> pd.DataFrame:
    frame = pd.read_csv(data / ELECTRICITY).rename(columns={"day": "block", "up": "y"})
    # The Victorian columns hold a constant filler for about the first year.
    is_measured = frame.groupby("block")["vicprice"].nunique() > 1
    return frame[frame["block"] >= is_measured.idxmax()]


def weather(data: Path) -> pd.DataFrame:
    frame = pd.read_csv(data / WEATHER).rename(columns={"t": "block", "rain": "y"})
    frame["block"] //= DAYS_PER_BLOCK
    return frame[frame.groupby("block")["y"].transform("size") == DAYS_PER_BLOCK]


STREAMS = {"electricity": electricity, "weather": weather}


def windows(frame: pd.DataFrame, horizon: int, number: int) -> list[pd.DataFrame]:
    """Return evenly spread stretches of the stream, with their blocks numbered from 0."""
    first, last = frame["block"].min(), frame["block"].max() + 1 - HISTORY - horizon
    if last - first < horizon * (number - 1):
        sys.exit(f"The stream is too short for {number} runs; lower --seeds or --horizon.")
    starts = np.linspace(first, last, number).astype(int)
    shifted = (frame.assign(block=frame["block"] - start) for start in starts)
    return [rows[rows["block"].between(0, HISTORY + horizon - 1)] for rows in shifted]


def run(results: Results, stream: str, window: pd.DataFrame, priors: dict, seed: int) -> None:
    features, is_past = list(window.columns.drop(["block", "y"])), window["block"] < HISTORY
    # Price spikes and faulty readings would otherwise decide every method's log loss.
    low, high = (window.loc[is_past, features].quantile(q) for q in (0.01, 0.99))
    window = window.assign(**window[features].clip(low, high, axis=1))
    train, test = window[is_past], window[~is_past]

    predictions = forecasts(window, features, HISTORY)
    tasks = mtl.Tasks(train[features], train["y"], task=train["block"])
    for name, prior in priors.items():
        method, parts = f"{name} on {stream}", []
        fit = results.fit(method, mtl.Model(prior, mtl.Bernoulli()), tasks, seed)
        with results.watching(method):
            for _, rows in test.groupby("block"):
                parts.append(fit.predict(rows[features], task=rows["block"], new_tasks="prior"))
                fit = fit.adapt(rows[features], rows["y"], task=rows["block"])
        predictions[name] = np.concatenate(parts)

    y = test["y"].to_numpy()
    for name, p in predictions.items():
        results.add(f"Log loss on {stream}", name, log_loss(y, p, labels=[0, 1]))
    predictions["Repeat the previous label"] = window["y"].shift()[~is_past].to_numpy()
    for name, p in predictions.items():
        results.add(f"Accuracy on {stream}", name, np.mean((p > 0.5) == y))


def main() -> None:
    parser = command_line(__doc__, 5, ELECTRICITY, WEATHER)
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=list(STREAMS))
    parser.add_argument("--horizon", type=int, default=25, help="blocks forecast in each run")
    arguments = parser.parse_args()
    if arguments.horizon < 1:
        parser.error("--horizon must be at least 1")
    results, priors = Results(), chosen(PRIORS, arguments.only)
    for stream in arguments.streams:
        frame = STREAMS[stream](arguments.data)
        for seed, window in enumerate(windows(frame, arguments.horizon, arguments.seeds)):
            run(results, stream, window, priors, seed)
        results.show(f"Log loss on {stream}", BASELINES)
        results.show(f"Accuracy on {stream}", BASELINES, higher=True)
    results.show_warnings()


if __name__ == "__main__":
    main()
