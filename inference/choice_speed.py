"""W9, against xlogit and bayesm: 1,000 people, each with 15 choices among 4.

Six attributes have correlated normal tastes. Five more choices of each person are held out. Our
time runs from a frame and a formula to a fit, and the first call is on other data.
"""

import choice_peers as peers
from timing import in_fresh_process

PEERS = {"bayesm": peers.with_bayesm, "xlogit": peers.with_xlogit}


def _race(names: list[str], people: int) -> list[list[str]]:
    first = peers.with_mtl_ppl(peers.simulate(1, people)[0])
    frame, _ = peers.simulate(0, people, choices=20)
    training, held_out = frame[frame["choice"] < 15], frame[frame["choice"] >= 15]
    ours = peers.with_mtl_ppl(training)
    our_scores = peers.scores(ours, held_out)["log score"]
    rows = [
        ["", "Time", "Against our repeat call", "Our lead in log score per choice"],
        ["mtl_ppl, repeat call", f"{ours.seconds:.2g} s", "", ""],
        ["mtl_ppl, first call", f"{first.seconds:.2g} s", "", ""],
    ]
    for name in names:
        theirs = PEERS[name](training)
        own = peers.scores(theirs, held_out)
        lead = (our_scores - own["log score"]).groupby(own["person"]).mean()
        times = f"{theirs.seconds:.0f} s", f"{theirs.seconds / ours.seconds:.0f}×"
        rows.append([name, *times, f"{lead.mean():.4f} ± {lead.sem():.4f}"])
    return rows


def table(installed: list[str], share: float) -> list[list[str]]:
    return in_fresh_process(
        _race, [x for x in PEERS if x in installed], max(10, round(1000 * share))
    )
