"""One of the processes of `test_distributed`. It pickles what it finds for the test to read."""

import pickle
import warnings
from contextlib import nullcontext
from pathlib import Path

import examples
import numpy as np
import numpyro
import numpyro.distributions as dist

import mtl_ppl as mtl
from mtl_ppl.core import blocks
from mtl_ppl.runtime.processes import ProcessGroup

SIZES = examples.SIZES * 3
GAUSSIAN = mtl.Gaussian()


def heavy_tailed(space):
    mean = numpyro.sample("mean", dist.Normal(space.location, 5 * space.scale).to_event(1))
    spread = numpyro.sample("spread", dist.HalfNormal(space.scale).to_event(1))
    return dist.StudentT(3, mean, spread).to_event(1)


MODELS = {
    "noisy": mtl.Model(mtl.Noisy(), GAUSSIAN),
    "plain units": mtl.Model(mtl.Noisy(), GAUSSIAN, standardize=False),
    "logistic": mtl.Model(mtl.Noisy(), mtl.Bernoulli()),
    "clusters": mtl.Model(mtl.Clusters(2), GAUSSIAN),
    "sources": mtl.Model(mtl.SparseSources(2), GAUSSIAN),
    "duplicated": mtl.Model(mtl.Duplicated(), GAUSSIAN),
    "custom": mtl.Model(heavy_tailed, GAUSSIAN),
}


def frame_of(name, sizes=SIZES):
    frame = examples.simulate(MODELS[name].likelihood, 0, sizes)
    if name == "duplicated":
        noise = np.random.default_rng(0).normal(size=len(frame))
        return frame.assign(y=frame["x1"] * (frame["g"] % 3) * 3 + frame["z"] + noise / 3)
    return frame


def own_part(frame, rank):
    """Unequal halves, so that the processes have different numbers of blocks."""
    return frame[(frame["g"] % 7 < 4) == (rank == 0)]


def results(fit):
    shared = {name: value.values for name, value in fit.shared.items()}
    summary = fit.population, fit.log_evidence, fit.converged
    return fit.coef, fit.coef_sd, shared, *summary


def fit(name, frame, formula=examples.FORMULA, **settings):
    # The integral over the shared sites takes thousands of exchanges, so only one model has it.
    with nullcontext() if name == "plain units" else examples.plugging_in():
        return MODELS[name].fit(mtl.Tasks.from_formula(formula, frame), progress=False, **settings)


def small_blocks():
    blocks._VALUES_ON_CPU, blocks._FEWEST_TASKS = 1, 8


def complaint(*arguments, **settings):
    try:
        fit(*arguments, distributed=True, **settings)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def traffic(rank, sizes):
    """Return the length of each message of one fit."""
    lengths, exchange = [], ProcessGroup._exchange
    ProcessGroup._exchange = lambda processes, vector: (
        lengths.append(len(vector)) or exchange(processes, vector)
    )
    fit("logistic", own_part(frame_of("logistic", sizes), rank), distributed=True)
    ProcessGroup._exchange = exchange
    return lengths


def everything(rank):
    found = {n: results(fit(n, own_part(frame_of(n), rank), distributed=True)) for n in MODELS}
    frame = frame_of("noisy")
    own, kinds = own_part(frame, rank), np.array(["a", "b", "c"])
    lacking = own.assign(kind=kinds[np.arange(len(own)) % (2 + rank)])
    found["shared task"] = complaint("noisy", frame[:200] if rank else frame[200:])
    found["levels"] = complaint("noisy", lacking, "y ~ kind + (1 | g)")
    found["transform"] = complaint("noisy", own, "y ~ scale(x1) + (1 | g)")
    found["seed"] = complaint("noisy", own, seed=rank)
    found["one fails"] = complaint("noisy", own.assign(y=1.0) if rank else own)
    found["afterwards"] = results(fit("noisy", own, distributed=True))
    found["traffic"] = [traffic(rank, sizes) for sizes in (SIZES, SIZES * 10)]
    return found


def main(rank, folder):
    warnings.filterwarnings("error", category=UserWarning)
    small_blocks()
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(everything(rank)))
