"""Race EM against xlogit and bayesm on W9: 1,000 people, each with 15 choices among 4.

    python inference/choice_speed.py [--seeds 1]

Six attributes have correlated normal tastes. Five more choices of each person are held out. Our
time runs from a frame and a formula to a fit, after a first call on other data. bayesm is Debian's
r-cran-bayesm.
"""

import argparse

import choice_peers as peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    seeds = parser.parse_args().seeds
    first = peers.with_mtl_ppl(peers.simulate(seeds)[0])
    print(f"Our first call: {first.seconds:.1f} s")
    for seed in range(seeds):
        frame, _ = peers.simulate(seed, choices=20)
        training, held_out = frame[frame["choice"] < 15], frame[frame["choice"] >= 15]
        ours = peers.with_mtl_ppl(training)
        our_scores = peers.scores(ours, held_out)["log score"]
        print(f"Seed {seed}, mtl_ppl: {ours.seconds:.2f} s, log score {our_scores.mean():.4f}")
        for name, peer in {"bayesm": peers.with_bayesm, "xlogit": peers.with_xlogit}.items():
            theirs = peer(training)
            own = peers.scores(theirs, held_out)
            lead = (our_scores - own["log score"]).groupby(own["person"]).mean()
            print(
                f"  {name}: {theirs.seconds:.0f} s, {theirs.seconds / ours.seconds:.0f} times ours;"
                f" our log score is ahead by {lead.mean():.4f} ± {lead.sem():.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
