"""EM's parts, for the tests that look at single steps and gradients."""

import examples
import jax
import numpy as np
from tqdm.auto import tqdm

import mtl_ppl as mtl
from mtl_ppl.binding import bind, with_features
from mtl_ppl.core.analysis import analyse, unflatten
from mtl_ppl.core.e_step import first_state
from mtl_ppl.engines.em import objective as em_objective
from mtl_ppl.engines.em.plan import make_plan
from mtl_ppl.engines.em.restarts import find_mode, warm_start_of
from mtl_ppl.engines.em.run import EMPoint, EMRunner, EMSettings
from mtl_ppl.engines.em.starts import starts_of_parts
from mtl_ppl.engines.em.step import iterate
from mtl_ppl.engines.gram_problem import gram_problem


def set_up(prior, likelihood, seed=0, priors=None):
    frame = examples.simulate(likelihood, seed)
    model, tasks = (
        mtl.Model(prior, likelihood, priors),
        examples.tasks_for(prior, frame),
    )
    return frame, model, tasks, gram_problem(bind(model, with_features(model, tasks)), mtl.EM())


def runner(problem, hyperprior, bound="quadrature"):
    """Return EM's runner, and the prior's first values."""
    starts = starts_of_parts(problem.joint, warm_start_of(problem), None)
    settings = EMSettings(hyperprior, bound, 1, 0.0)
    plan = make_plan(settings.hyperprior, settings.bound, problem)
    return EMRunner(plan, problem, tqdm(disable=True), settings), starts


def histories(prior, likelihood, hyperprior, guarded=False):
    """Yield the objectives of steps from wild starts: plain ones, unless `guarded`.

    The loop rejects a bad step, so a fit's history alone would hide a wrong M-step.
    """
    for seed in range(5):
        problem, rng = set_up(prior, likelihood, seed)[3], np.random.default_rng(seed)
        # The thesis's logistic bound, unlike quadrature, needs no damping.
        own, starts = runner(
            problem, hyperprior, "quadrature" if likelihood.exact else "jaakkola_jordan"
        )
        joint, number = problem.joint, analyse(problem.joint).components
        responsibilities = rng.dirichlet(np.ones(number), joint.num_tasks).T if number > 1 else None
        state = first_state(joint, responsibilities, None if likelihood.exact else problem.gram)
        searched, iterated, state = own.point(starts, state, np.zeros(2, np.uint32))
        held = (
            em_objective.to_values(own.plan.searched, joint, searched.point)
            if own.plan.searched
            else {}
        )
        for name, value in iterated.values.items():
            if name not in ("weights", "sticks"):
                iterated.values[name] = np.asarray(value * rng.choice([0.03, 0.3, 3, 20]))
        history = []
        if guarded:
            settings = EMSettings(hyperprior, "quadrature", 2000, 1e-8)
            ascent = own.maximise(EMPoint(searched, iterated, state), settings).ascent
            assert ascent.stop_reason == "converged"
            yield ascent.history
            continue
        for _ in range(25):
            step = own.blocks.run(iterate, own.plan, held, False, iterated, state.marked)
            iterated, state, _ = step.proposal
            history.append(float(step.objective))
        yield history


def gradient_at_mode(prior, likelihood, hyperprior, constrained=False):
    """Return each site's value where EM stops, and the objective's gradient there by autodiff."""
    problem = set_up(prior, likelihood)[3]
    settings = EMSettings(hyperprior, "quadrature", 2000, 1e-14)
    joint, values, state, ascent, *_ = find_mode(settings, problem, 0, False)
    assert ascent.stop_reason == "converged"
    analysis = analyse(joint)
    # With its prior, the linear block is integrated out, and so is no argument of the objective.
    sites = tuple(s for s in analysis.free if not (s.integrated or (hyperprior and s.solvable)))

    def objective(point):
        def evaluate(others):
            return joint.evaluate(*((others | point, {}) if constrained else (others, point)))

        settings = em_objective.Objective(hyperprior, "quadrature")
        return settings.given(sites, joint, evaluate, values, problem.observed, state)

    point = {site.name: values[site.name] for site in sites}
    if not constrained:
        point = unflatten(em_objective.to_point(sites, joint, values), sites)
    return {
        name: (point[name], slope) for name, slope in jax.jit(jax.grad(objective))(point).items()
    }
