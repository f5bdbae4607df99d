"""Compare EM with NUTS on simulated choices.

    python inference/choice_accuracy.py [CASE ...]

For each case this prints EM's sds between people over NUTS's, and how often each engine's 90%
intervals hold the people's true tastes.
"""

import argparse

import choice_peers as peers
import numpy as np

import mtl_ppl as mtl

CASES = {
    "W9": {},
    "few_terms": {"people": 300, "choices": 8, "size": 3, "terms": 2},
    "conjoint": {"people": 400, "choices": 12, "size": 3, "terms": 8, "sd": 0.8},
    "few_choices": {"people": 500, "choices": 6, "size": 4, "terms": 5},
    "large_sets": {"people": 200, "choices": 10, "size": 12, "terms": 4, "sd": 1.5},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    model = mtl.Model(mtl.Noisy(), mtl.DiscreteChoice())
    for name in parser.parse_args().cases:
        frame, tastes = peers.simulate(seed=1, **CASES[name])
        engines = mtl.EM(), mtl.NUTS(chains=2, warmup=300, draws=700)
        fits = [model.fit(peers.tasks_of(frame), engine, progress=False) for engine in engines]
        ratios = np.sqrt(np.divide(*(np.diagonal(fit.shared["covariance"]) for fit in fits)))
        em, nuts = (((fit.coef - tastes).abs() < 1.645 * fit.coef_sd).values.mean() for fit in fits)
        print(
            f"{name}: sds {ratios.min():.3f} to {ratios.max():.3f} of NUTS's; "
            f"coverage {em:.1%}, and NUTS's {nuts:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
