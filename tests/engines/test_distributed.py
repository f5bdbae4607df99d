"""Two processes on loopback, the second with two devices, against one process."""

import os
import pickle
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import examples
import numpy as np
import pandas as pd
import processes
import pytest
from numpy.testing import assert_allclose
from running import ROOT

import mtl_ppl as mtl

pytestmark = [pytest.mark.slow, pytest.mark.integrates]
PATIENCE = 600
# JAX must join the others before the tests' examples make their first array.
MEMBER = """
import sys, jax
address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 1 + rank)
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import processes
processes.main(rank, sys.argv[3])
"""


@contextmanager
def started(script, arguments_of, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    running = []
    for rank in (0, 1):
        with (folder / f"{rank}.log").open("w") as log:
            command = [sys.executable, *script, address, *map(str, arguments_of(rank))]
            environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT / "tests")}
            running.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
    try:
        yield running
    finally:
        for process in running:
            process.kill()
            process.wait()


def finish(running, folder):
    for rank, process in enumerate(running):
        assert process.wait(PATIENCE) == 0, (folder / f"{rank}.log").read_text()


def assert_same(halves, whole, error):
    coef, coef_sd, shared, population, log_evidence, converged = whole
    assert converged
    for part, expected in enumerate([coef, coef_sd]):
        joined = pd.concat([half[part] for half in halves]).sort_index()
        pd.testing.assert_frame_equal(joined, expected, rtol=0, atol=error)
    for half in halves:
        for name, value in shared.items():
            assert_allclose(half[2][name], value, rtol=error, atol=error, err_msg=name)
        pd.testing.assert_frame_equal(half[3], population, rtol=0, atol=error)
        assert half[4:] == (pytest.approx(log_evidence, abs=error), True)


def test_two_processes_fit_as_one_and_refuse_as_one(tmp_path):
    with started(["-c", MEMBER], lambda rank: [rank, tmp_path], tmp_path) as running:
        alone = {
            n: processes.results(processes.fit(n, processes.frame_of(n))) for n in processes.MODELS
        }
        finish(running, tmp_path)
    found = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]
    for name, whole in alone.items():
        # Those two take another path, by other regroupings or by a search, to EM's tolerance.
        error = 1e-3 if name in ("duplicated", "custom") else 1e-6
        assert_same([own[name] for own in found], whole, error)

    for own in found:
        assert "rows in more than one process, such as 20" in own["shared task"]
        assert "differ in their terms" in own["levels"]
        assert "differ in what their formula learned" in own["transform"]
        assert "differ in their model, engine, seed" in own["seed"]
    assert "Another process of this fit failed" in found[0]["one fails"]
    assert "The response is constant" in found[1]["one fails"]
    assert_same([own["afterwards"] for own in found], alone["noisy"], 1e-6)

    # After the check of the labels, no message is longer for ten times the tasks.
    few, many = found[0]["traffic"]
    assert max(many[10:]) == max(few[10:])


@pytest.mark.exhaustive
def test_the_launch_example_stops_when_a_process_dies_and_then_resumes(tmp_path):
    frame = examples.simulate(None, 0, processes.SIZES)
    files = [tmp_path / f"part-{rank}.csv" for rank in (0, 1)]
    for rank, file in enumerate(files):
        processes.own_part(frame, rank).to_csv(file, index=False)
    saved = [file.with_suffix(".nc") for file in files]

    def launched(steps):
        given = examples.FORMULA, "--steps", steps
        return started(
            [ROOT / "docs/launch.py"], lambda rank: [2, rank, *given, files[rank]], tmp_path
        )

    # One step cannot show convergence, so this goes on until it is stopped.
    with launched(1) as (survivor, victim):
        deadline = time.monotonic() + PATIENCE
        while not all(path.exists() for path in saved):
            assert time.monotonic() < deadline
            assert survivor.poll() is None, (tmp_path / "0.log").read_text()
            time.sleep(0.1)
        victim.kill()
        assert survivor.wait(PATIENCE) != 0
    assert "died, or cannot be reached" in (tmp_path / "0.log").read_text()

    before = mtl.load(saved[0]).history[-1]
    with launched(50) as running:
        finish(running, tmp_path)
    fits, whole = [mtl.load(path) for path in saved], examples.fit(frame)
    assert fits[0].history[0] >= before - 1e-9 > whole.history[0]
    gap = (pd.concat([fit.coef for fit in fits]).sort_index() - whole.coef) / whole.coef_sd
    assert np.abs(gap.to_numpy()).max() < 1e-3
