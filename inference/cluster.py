"""Measure a fit by two processes on loopback, and project it to a cluster."""

import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple
from unittest import mock

import numpy as np
from workloads import Workload

# What the projection assumes: the size of the cluster and of the fit, and the network's speed.
MACHINES = 100
TASKS = 100_000_000
SECONDS_PER_HOP = 1e-4
SECONDS_PER_BYTE = 8 / 10e9


class Progress(NamedTuple):
    """The clock and the traffic so far, at the start of an iteration."""

    time: float
    exchanges: int
    sent: int  # bytes


class Measurement(NamedTuple):
    """What one process measured of its second fit."""

    seconds: float
    iterations: int
    per_iteration: float  # seconds
    exchanges: float  # per iteration
    sent: float  # bytes per iteration
    coef: np.ndarray
    labels_sent: int  # bytes, once


def _measure(workload: Workload, address: str | None, rank: int) -> Measurement:
    """Fit alone or, given an address, as one of two processes with half the cores each."""
    if address:
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores[rank::2] or cores)
        os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    import mtl_ppl as mtl
    from mtl_ppl.core.blocks import Blocks
    from mtl_ppl.runtime.processes import ProcessGroup

    frame = workload.simulate(0)
    if address:
        jax.distributed.initialize(
            address,
            2,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        frame = frame[frame["task"] * 2 // workload.tasks == rank]
    model = mtl.Model(mtl.Noisy(), mtl.Gaussian())
    tasks = mtl.Tasks.from_formula(workload.formula, frame)

    def fit_with_intervals() -> mtl.Fit:
        fit = model.fit(tasks, progress=False, distributed=bool(address))
        # Several processes compute these during the fit, and one process only when asked.
        _ = fit.coef_sd
        return fit

    fit_with_intervals()
    sizes: list[int] = []
    progress: list[Progress] = []
    exchange = ProcessGroup._exchange
    run = Blocks.run

    def counted(processes: ProcessGroup, vector: np.ndarray) -> np.ndarray:
        sizes.append(vector.nbytes)
        return exchange(processes, vector)

    def recorded(*arguments: object) -> object:
        progress.append(Progress(time.perf_counter(), len(sizes), sum(sizes)))
        return run(*arguments)

    with (
        mock.patch.object(ProcessGroup, "_exchange", counted),
        mock.patch.object(Blocks, "run", recorded),
    ):
        start = time.perf_counter()
        fit = fit_with_intervals()
        seconds = time.perf_counter() - start
    if address:
        jax.distributed.shutdown()
    return Measurement(
        seconds=seconds,
        iterations=len(progress),
        per_iteration=np.median(np.diff([step.time for step in progress])),
        exchanges=np.median(np.diff([step.exchanges for step in progress])),
        sent=np.median(np.diff([step.sent for step in progress])),
        coef=fit.coef.to_numpy(),
        labels_sent=progress[0].sent,
    )


def table(workload: Workload) -> list[list[str]]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    context = get_context("spawn")
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        alone = pool.submit(_measure, workload, None, 0).result()
        first, second = pool.map(_measure, [workload] * 2, [address] * 2, [0, 1])
    gap = np.abs(np.vstack([first.coef, second.coef]) - alone.coef).max()

    # A ring of P machines adds a message up in 2 (P - 1) hops, and each sends it twice in all.
    network = (
        first.exchanges * 2 * (MACHINES - 1) * SECONDS_PER_HOP + 2 * first.sent * SECONDS_PER_BYTE
    )
    load_per_machine = TASKS / MACHINES / workload.tasks
    labels = 2 * first.labels_sent * MACHINES / 2 * SECONDS_PER_BYTE
    projected = first._replace(
        seconds=load_per_machine * first.seconds + first.iterations * network + labels,
        per_iteration=load_per_machine * first.per_iteration + network,
    )
    rows = [["", "Tasks", "Fit", "Iterations", "Each takes", "and exchanges", "`coef` differs by"]]
    cases = [
        ("One process", workload.tasks, alone, ""),
        ("Two, on half the cores each", workload.tasks, first, f"{gap:.0e}"),
        (f"*Projection*, {MACHINES} such machines", TASKS, projected, ""),
    ]
    for name, count, case, differs in cases:
        traffic = f"{case.sent / 1000:.1f} kB in {case.exchanges:.0f} messages" if case.sent else ""
        times = f"{case.seconds:.2g} s", str(case.iterations), f"{1000 * case.per_iteration:.0f} ms"
        rows.append([name, f"{count:,}", *times, traffic, differs])
    return rows
