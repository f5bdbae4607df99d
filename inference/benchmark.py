"""Run the benchmarks beside every installed peer, and write their tables and plot in docs/speed.md.

Run it on an otherwise idle machine. With all the peers it takes an hour or more.
"""

import argparse
import os
import platform
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import choice_speed
import cluster
import contenders
import efficiency
import pandas as pd
import races
import sampling_speed
import scaling
import small_models
from workloads import WORKLOADS

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"
PEERS_OF = {
    "races": contenders.PEERS,
    "day": small_models.PEERS,
    "choices": choice_speed.PEERS,
    "samplers": sampling_speed.PEERS,
}
PEERS = list(dict.fromkeys(peer for own in PEERS_OF.values() for peer in own))

Table = list[list[str]]


def shrunk(workload, given: argparse.Namespace):
    """Return the workload with the share of its tasks that was asked for."""
    return workload._replace(tasks=max(10, round(workload.tasks * given.share)))


def chosen(given: argparse.Namespace, *names: str) -> dict:
    return {name: shrunk(WORKLOADS[name], given) for name in names}


def run_races(given: argparse.Namespace) -> Table:
    results = pd.concat(
        races.run(
            name,
            race._replace(workload=shrunk(race.workload, given)),
            given.peers,
            given.repeats,
            given.limit,
        )
        for name, race in races.RACES.items()
        if name[:2] in given.workloads
    )
    races.plot(results, given.page.with_suffix(".png"))
    return races.table(results)


def run_samplers(given: argparse.Namespace) -> Table:
    workloads = {
        n: shrunk(w, given) for n, w in sampling_speed.RACES.items() if n[:2] in given.workloads
    }
    return sampling_speed.table(workloads, given.peers, given.steps, given.seeds)


PARTS: dict[str, Callable[[argparse.Namespace], Table]] = {
    "races": run_races,
    "day": lambda given: small_models.table(given.peers, min(given.repeats, 3)),
    "choices": lambda given: choice_speed.table(given.peers, given.share),
    "samplers": run_samplers,
    "efficiency": lambda given: efficiency.table(chosen(given, "W2", "W4")),
    "growth": lambda given: scaling.growth(chosen(given, "W1", "W3", "W4"), min(given.repeats, 3)),
    "serving": lambda given: scaling.serving(*chosen(given, "W3").values()),
    "precision": lambda given: scaling.precision(chosen(given, *WORKLOADS), min(given.repeats, 3)),
    "cluster": lambda given: cluster.table(*chosen(given, "W3").values()),
}


def machine() -> str:
    details = Path("/proc/cpuinfo")
    found = details.exists() and re.search(r"model name\s*: (.*)", details.read_text())
    cores = f"{os.cpu_count()} cores of {found[1] if found else platform.machine()}"
    return f"{cores}, Python {platform.python_version()}, JAX {version('jax')}"


def write(page: Path, part: str, text: str) -> None:
    """Replace what stands between the part's two marks."""
    start, end = f"<!-- {part} -->", f"<!-- end of {part} -->"
    before, _, rest = page.read_text("utf-8").partition(start)
    page.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}", "utf-8")


def main() -> None:
    names = sorted({name[:2] for name in races.RACES})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, help="to race")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--limit", type=float, default=150, help="seconds for a peer's call")
    parser.add_argument("--steps", type=int, default=500, help="of warm-up, and as many kept")
    parser.add_argument("--seeds", type=int, default=1, help="of each sampler")
    parser.add_argument("--share", type=float, default=1.0, help="of the tasks, for a quick trial")
    parser.add_argument("--page", type=Path, default=PAGE, help="a copy to write in instead")
    given = parser.parse_args()
    if min(given.repeats, given.seeds) < 1:
        parser.error("--repeats and --seeds must be at least 1")
    if not given.page.is_file():
        parser.error(f"{given.page} does not exist")

    versions = {peer: contenders.version_of(peer) for peer in given.peers}
    given.peers = [peer for peer in given.peers if versions[peer]]
    for part in given.parts:
        head, *body = PARTS[part](given)
        text = "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])
        facts = [machine()]
        for peer in PEERS_OF.get(part, ()):
            absence = "not installed: skipped" if peer in versions else "left out"
            facts += [f"{peer} {versions.get(peer) or absence}"] * ("," not in peer)
        text += f"\n\n{', '.join(facts)}."
        print(f"{part}\n{text}\n", flush=True)
        write(given.page, part, text)


if __name__ == "__main__":
    main()
