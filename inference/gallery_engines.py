"""Fit each prior of the gallery by every engine, to tasks of its own kind.

python inference/gallery_engines.py [NAME ...] [--seeds 5] [--terms 4]
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import mtl_ppl as mtl

sys.path.append(str(Path(__file__).parents[1] / "models"))
import gallery
from gallery_tasks import Simulated


def outside_intervals(em: mtl.Fit, nuts: mtl.Fit) -> tuple[list[str], int]:
    """Name each of EM's shared estimates that NUTS's 90% interval misses, and count them all."""
    draws, missed, count = nuts.draws(2000), [], 0
    for name, estimate in em.shared.items():
        low, high = np.quantile(draws[name], [0.05, 0.95], axis=0)
        varies = high - low > 1e-9  # a network's weights do not, nor a triangle's zeros
        missed += [str(name)] * int((varies & ((estimate < low) | (estimate > high))).sum())
        count += int(varies.sum())
    return missed, count


def study(name: str, tasks: int, rows: int, terms: int, seeds: int) -> dict[str, object]:
    """Compare EM with the zoo over the seeds, and with the samplers on the first."""
    model, ratios = mtl.Model(getattr(gallery, name), mtl.Gaussian()), []
    rivals = [mtl.Noisy()]
    if name == "neural_decoder":
        rivals = [mtl.Subspace(rank) for rank in range(1, terms)]
    for seed in reversed(range(seeds)):
        data = Simulated.of(name, tasks, rows, terms, seed)
        fits = [mtl.Model(x, mtl.Gaussian()).fit(data.tasks(False), progress=False) for x in rivals]
        em = model.fit(data.tasks(), progress=False)
        ratios.append(data.error(em) / min(map(data.error, fits)))
    svi, start = model.fit(data.tasks(), mtl.SVI(), progress=False), time.perf_counter()
    nuts = model.fit(data.tasks(), mtl.NUTS(), progress=False)
    seconds = time.perf_counter() - start
    missed, count = outside_intervals(em, nuts)
    return {
        "error over the zoo's": np.mean(ratios),
        "se": np.std(ratios, ddof=1) / np.sqrt(seeds),
        "SVI's over EM's": data.error(svi) / data.error(em),
        "NUTS's over EM's": data.error(nuts) / data.error(em),
        "inside": f"{count - len(missed)} of {count}",
        "outside": ", ".join(sorted(set(missed))),
        "population sd over NUTS's": float((em.population["sd"] / nuts.population["sd"]).mean()),
        "NUTS": f"{nuts.stop_reason}, {seconds:.0f} s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[prior.__name__ for prior in gallery.GALLERY])
    for option, default in {"tasks": 150, "rows": 8, "terms": 4, "seeds": 5}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the table has NUTS's verdict
    for name in options.names:
        found = study(name, options.tasks, options.rows, options.terms, options.seeds)
        print(pd.DataFrame(found, index=[name]).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
