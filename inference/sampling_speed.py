"""Race NUTS against a hand-written non-centred NumPyro model, and against Bambi.

The score is the smallest effective sample size (ArviZ's bulk ESS) of the shared quantities, per
second from a data frame to draws. Every sampler runs 4 chains of 500 + 500 steps on all the cores,
with its own default priors and precision. Each seed gets a fresh process, whose first call
excludes imports and includes compilation; its repeat call is on new data of the same shape.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from timing import in_fresh_process
from workloads import WORKLOADS, Workload

CHAINS = 4
RACES = {"W1": WORKLOADS["W1"], "W4 with 200 tasks": WORKLOADS["W4"]._replace(tasks=200)}
# Samples a frame's posterior, and returns an untimed reader of the shared quantities' chains.
Sampler = Callable[[pd.DataFrame, int], Callable[[], list[Any]]]


def with_mtl_ppl(workload: Workload, steps: int, prior: Any = None) -> Sampler:
    import mtl_ppl as mtl

    def sample(frame: pd.DataFrame, seed: int) -> Callable[[], list[Any]]:
        likelihood = mtl.Bernoulli() if workload.logistic else mtl.Gaussian()
        model = mtl.Model(prior or mtl.Noisy(), likelihood)
        tasks = mtl.Tasks.from_formula(workload.formula, frame)
        fit = model.fit(tasks, mtl.NUTS(CHAINS, steps, steps), seed, progress=False)
        none = {"log_likelihood": False, "posterior_predictive": False, "prior": False}
        return lambda: [fit.to_arviz(**none).posterior[name] for name in fit.shared]

    return sample


def with_numpyro(workload: Workload, steps: int) -> Sampler:
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    numpyro.set_host_device_count(CHAINS)
    size = workload.features

    def model(x: Any, task: Any, y: Any) -> None:
        mean = numpyro.sample("mean", dist.Normal(0, 5).expand([size]))
        sd = numpyro.sample("sd", dist.HalfNormal(1).expand([size]))
        factor = sd[:, None] * numpyro.sample("correlation", dist.LKJCholesky(size, 2.0))
        numpyro.deterministic("covariance", factor @ factor.T)
        raw = numpyro.sample("raw", dist.Normal().expand([workload.tasks, size]))
        eta = (x * (mean + raw @ factor.T)[task]).sum(axis=1)
        if workload.logistic:
            numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)
        else:
            noise_sd = numpyro.sample("noise_sd", dist.HalfNormal(2))
            numpyro.sample("y", dist.Normal(eta, noise_sd), obs=y)

    method = "parallel" if jax.local_device_count() >= CHAINS else "vectorized"
    settings = {"num_warmup": steps, "num_samples": steps, "num_chains": CHAINS}
    mcmc = MCMC(NUTS(model), **settings, chain_method=method, progress_bar=False)

    def sample(frame: pd.DataFrame, seed: int) -> Callable[[], list[Any]]:
        x = np.c_[np.ones(len(frame)), frame[workload.columns]]
        mcmc.run(jax.random.key(seed), x, frame["task"].to_numpy(), frame["y"].to_numpy())
        draws = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
        return lambda: [draws[n] for n in ("mean", "covariance", "noise_sd") if n in draws]

    return sample


def with_bambi(workload: Workload, steps: int) -> Sampler:
    import bambi

    def sample(frame: pd.DataFrame, seed: int) -> Callable[[], list[Any]]:
        family = "bernoulli" if workload.logistic else "gaussian"
        model = bambi.Model(workload.formula, frame, family=family)
        draws = model.fit(
            steps,
            steps,
            chains=CHAINS,
            cores=min(CHAINS, os.cpu_count()),
            random_seed=seed,
            progressbar=False,
            compute_convergence_checks=False,
        ).posterior
        return lambda: [site for site in draws.data_vars.values() if site.ndim == 2]

    return sample


def measure(library: Callable, workload: Workload, steps: int, seed: int) -> list[list[float]]:
    """Return the smallest ESS and the seconds, of a first call and of a repeat call."""
    import arviz as az

    with tempfile.TemporaryDirectory() as cache:
        # Bambi's compiler keeps a cache on disk, which a first call must not find.
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache}"
        sample, results = library(workload, steps), []
        for own in (seed, seed + 100):
            frame, start = workload.simulate(own), time.perf_counter()
            read = sample(frame, own)
            seconds = time.perf_counter() - start
            values = np.dstack([np.asarray(site).reshape(CHAINS, steps, -1) for site in read()])
            results.append([min(float(az.ess(x)) for x in np.moveaxis(values, 2, 0)), seconds])
    return results


PEERS = {"NumPyro": with_numpyro, "Bambi": with_bambi}


def table(
    workloads: dict[str, Workload], peers: list[str], steps: int, seeds: int
) -> list[list[str]]:
    """Return a table of medians over the seeds."""
    rows = [["", "Sampler", "First call: ESS in seconds", "Our lead", "Repeat call", "Our lead"]]
    libraries = {"mtl_ppl": with_mtl_ppl} | {name: PEERS[name] for name in PEERS if name in peers}
    for title, workload in workloads.items():
        rates = {}
        for name, library in libraries.items():
            runs = [in_fresh_process(measure, library, workload, steps, s) for s in range(seeds)]
            print(title, name, np.round(runs, 1).tolist(), file=sys.stderr)
            ess, seconds = np.moveaxis(runs, 2, 0)
            rates[name], is_ours = np.median(ess / seconds, axis=0), name == "mtl_ppl"
            rows.append([f"**{title}**", f"**{name}**"] if is_ours else ["", name])
            for call, lead in enumerate(rates["mtl_ppl"] / rates[name]):
                figures = f"{np.median(ess[:, call]):,.0f} in {np.median(seconds[:, call]):.3g}"
                rows[-1] += [figures, "" if is_ours else f"{lead:.3g}×"]
    return rows
