"""Compare EM with NUTS on simulated choices, and on real purchases.

    python inference/choice_accuracy.py [CASE ...]

For a simulated case this prints EM's sds between people over NUTS's, and how often each engine's
90% intervals hold the people's true tastes. For a product it prints, term by term, that ratio and
the ratio of the people's posterior sds.
"""

import argparse
import sys
import time
from pathlib import Path

import choice_peers as peers
import numpy as np
import pandas as pd

import mtl_ppl as mtl

sys.path.append(str(Path(__file__).parent.parent / "models"))
from purchases import purchases

MODEL = mtl.Model(mtl.Noisy(), mtl.DiscreteChoice())
PRODUCTS = ("Catsup", "Cracker", "Yogurt")
CASES = {
    "W9": {},
    "few_terms": {"people": 300, "choices": 8, "size": 3, "terms": 2},
    "conjoint": {"people": 400, "choices": 12, "size": 3, "terms": 8, "sd": 0.8},
    "few_choices": {"people": 500, "choices": 6, "size": 4, "terms": 5},
    "large_sets": {"people": 200, "choices": 10, "size": 12, "terms": 4, "sd": 1.5},
}


def sds_between_people(fit: mtl.Fit) -> np.ndarray:
    return np.sqrt(np.diagonal(fit.shared["covariance"]))


def compare_simulated(name: str) -> None:
    frame, tastes = peers.simulate(seed=1, **CASES[name])
    engines = mtl.EM(), mtl.NUTS(chains=2, warmup=300, draws=700)
    fits = [MODEL.fit(peers.tasks_of(frame), engine, progress=False) for engine in engines]
    ratios = np.divide(*map(sds_between_people, fits))
    em, nuts = (((fit.coef - tastes).abs() < 1.645 * fit.coef_sd).values.mean() for fit in fits)
    print(
        f"{name}: sds {ratios.min():.3f} to {ratios.max():.3f} of NUTS's; "
        f"coverage {em:.1%}, and NUTS's {nuts:.1%}",
        flush=True,
    )


def compare_real(product: str) -> None:
    tasks = peers.tasks_of(purchases(product))
    between, within = {}, {}
    for name, engine in {"EM": mtl.EM(), "NUTS": mtl.NUTS(chains=2, draws=3000)}.items():
        start = time.perf_counter()
        fit = MODEL.fit(tasks, engine, progress=False)
        between[name], within[name] = sds_between_people(fit), fit.coef_sd.mean()
        print(f"{product}: {name} with intervals took {time.perf_counter() - start:.0f} s")
    table = {
        "NUTS's sd between people": between["NUTS"],
        "EM's over it": between["EM"] / between["NUTS"],
        "EM's posterior sds over NUTS's": within["EM"] / within["NUTS"],
    }
    print(pd.DataFrame(table).round(2).to_string(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, *PRODUCTS])
    for name in parser.parse_args().cases:
        (compare_real if name in PRODUCTS else compare_simulated)(name)


if __name__ == "__main__":
    main()
