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

# What the projection assumes: the machines, and their network's seconds per hop and per byte.
MACHINES, TASKS, HOP, PER_BYTE = 100, 100_000_000, 1e-4, 8 / 10e9


class Member(NamedTuple):
    seconds: float
    iterations: int
    per_iteration: float  # seconds
    exchanges: float  # per iteration
    sent: float  # bytes per iteration
    coef: np.ndarray
    labels_sent: int  # bytes, once


def _member(workload: Workload, address: str | None, rank: int) -> Member:
    """With an address, be one of two processes that have half the cores each."""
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
    model, tasks = (
        mtl.Model(mtl.Noisy(), mtl.Gaussian()),
        mtl.Tasks.from_formula(workload.formula, frame),
    )
    model.fit(tasks, progress=False, distributed=bool(address))
    sizes, marks, exchange, run = [], [], ProcessGroup._exchange, Blocks.run

    def counted(processes: ProcessGroup, vector: np.ndarray) -> np.ndarray:
        sizes.append(vector.nbytes)
        return exchange(processes, vector)

    def marked(*arguments: object) -> object:
        marks.append((time.perf_counter(), len(sizes), sum(sizes)))
        return run(*arguments)

    with (
        mock.patch.object(ProcessGroup, "_exchange", counted),
        mock.patch.object(Blocks, "run", marked),
    ):
        start = time.perf_counter()
        fit = model.fit(tasks, progress=False, distributed=bool(address))
        seconds = time.perf_counter() - start
    if address:
        jax.distributed.shutdown()
    each = np.median(np.diff(marks, axis=0), axis=0)
    return Member(seconds, len(marks), *each, fit.coef.to_numpy(), marks[0][2])


def table(workload: Workload) -> list[list[str]]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    context = get_context("spawn")
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        alone = pool.submit(_member, workload, None, 0).result()
        first, second = pool.map(_member, [workload] * 2, [address] * 2, [0, 1])
    gap = np.abs(np.vstack([first.coef, second.coef]) - alone.coef).max()

    # A ring of P machines adds a message up in 2 (P - 1) hops, and each sends it twice in all.
    network = first.exchanges * 2 * (MACHINES - 1) * HOP + 2 * first.sent * PER_BYTE
    share = TASKS / MACHINES / workload.tasks
    labels = 2 * first.labels_sent * MACHINES / 2 * PER_BYTE
    projected = first._replace(
        seconds=share * alone.seconds + first.iterations * network + labels,
        per_iteration=share * alone.per_iteration + network,
    )
    rows = [["", "Tasks", "Fit", "Iterations", "Each takes", "and exchanges", "`coef` differs by"]]
    cases = [
        ("One process", workload.tasks, alone, ""),
        ("Two, on half the cores each", workload.tasks, first, f"{gap:.0e}"),
        (f"*Projection*, {MACHINES} such machines", TASKS, projected, ""),
    ]
    for name, count, own, differs in cases:
        traffic = f"{own.sent / 1000:.1f} kB in {own.exchanges:.0f} messages" if own.sent else ""
        times = f"{own.seconds:.2g} s", str(own.iterations), f"{1000 * own.per_iteration:.0f} ms"
        rows.append([name, f"{count:,}", *times, traffic, differs])
    return rows
