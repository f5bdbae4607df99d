"""Turn the manifest of format 1 into a document of format 2.

Format 1 stored the fields of the classes of release 0.1.0, each object with its class's tag under
"type". This module works on plain data and describes that release, so it imports none of the
library's classes and does not change when they do.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpyro.distributions import constraints
from scipy import sparse

from mtl_ppl.storage.format1_formulas import migrate_formula
from mtl_ppl.storage.tables import Document, without

_INDEPENDENT_INTERCEPT_SD = 2.5
_SOLVERS = {"wide_gaussian": "wide", "wide_mode": "wide", "selection": "penalised"}


def migrate(old: Document) -> Document:
    """Return the document of a fit, a topic fit or a detector."""
    return {"Fit": _fit, "TopicFit": _topic_fit, "Detector": _detector}[old["type"]](old)


def _take(old: Document, *entries: str) -> Document:
    """Copy some fields. The entry "old > new" gives a field another key."""
    pairs = (entry.partition(" > ") for entry in entries)
    return {key or field: old[field] for field, _, key in pairs}


def _maybe(convert: Callable[[Document], object], old: Document | None) -> object:
    return None if old is None else convert(old)


def _fit(old: Document) -> Document:
    tasks = old["roster"]
    posterior = tasks["posterior"]
    is_gram = tasks["type"] == "narrow_roster"
    return {
        "kind": "fit",
        **_take(old, "title", "classes"),
        "engine": _public(old["engine"]),
        "solver": "gram" if is_gram else _SOLVERS[posterior["type"]],
        "data": _reader(old["reader"]),
        "model": _model(posterior),
        "tasks": {
            **_take(tasks, "labels", "num_fitted"),
            **({} if is_gram else _take(tasks, "forgotten > labels_without_rows")),
            "context": _context(tasks["context"]),
        },
        "posterior": _gram_posterior(posterior) if is_gram else _row_posterior(posterior),
        "run": _run(old["outcome"]),
        "rows": {
            "batches": list(map(_batch, old["record"]["batches"])),
            "sizes_left_out": old["record"]["forgotten"],
        },
    }


# The model.


def _public(old: Document) -> Document:
    """Convert a prior, a likelihood or an engine, whose tag and fields were its public ones."""
    match old["type"]:
        case "absent":
            return {"kind": "code", "description": old["name"]}
        case "Mixture":
            return {"kind": "Mixture", "priors": list(map(_public, old["priors"]))}
        case "task_noise":
            return {"kind": "Gaussian", "per_task": True}
    return {"kind": old["type"], **without(old, "type", "centred")}


def _model(posterior: Document) -> Document:
    old = posterior["joint"]
    units = old["units"]
    return {
        "prior": _public(old["prior"]),
        "likelihood": _public(old["likelihood"]),
        "priors": {
            name: _public(override) if isinstance(override, dict) else override
            for name, override in old["overrides"].items()
        },
        "signature": None if old["signature"] is None else _signature(posterior),
        "units": {
            "coefficients": _take(
                units["coefficients"],
                *("gain", "centre > column_centres"),
                *("pivot > intercept", "level > response_centre"),
            ),
            "response_scale": units["response"],
        },
        "ties_between_tasks": old["ties"]["name"].lower(),
        "truncations": [],
    }


# Format 1 held the hyperparameters from which the default priors built each covariance. Format 2
# holds the result: a Cholesky factor in standard units, or for `relevance` a vector of scales.


class _Site(NamedTuple):
    """A hyperparameter."""

    name: str  # with the scope's prefix
    shape: tuple[int, ...]


class _Built(NamedTuple):
    """A quantity that the default priors built from hyperparameters."""

    name: str
    shape: tuple[int, ...]
    sites: dict[str, _Site]  # under their names without the scope's prefix
    intercept: int | None

    def value(self, site_values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Compute the quantity as release 0.1.0 did. The sites may have a first axis of draws."""
        values = {role: site_values[site.name] for role, site in self.sites.items()}
        if "feature_scale" in values:
            return values["feature_scale"]
        size = self.shape[-1]
        is_intercept = np.arange(size) == self.intercept
        # Only `Independent` has an intercept and no scale for it.
        scales = np.full(size, _INDEPENDENT_INTERCEPT_SD)
        for role, applies in (("intercept_scale", is_intercept), ("slope_scale", ~is_intercept)):
            if role in values:
                scales = np.where(applies, values[role][..., None], scales)
        if "covariance_shape" in values:
            if self.has_full_shape:
                return scales[..., None] * values["covariance_shape"]
            scales = scales * values["covariance_shape"]
        return scales[..., None] * np.eye(size)

    @property
    def has_full_shape(self) -> bool:
        return any(site.shape == self.shape for site in self.sites.values())


def _built_quantities(posterior: Document) -> Iterator[_Built]:
    joint = posterior["joint"]
    dims = dict(posterior["anchor"]["outline"]["dims"])
    terms = joint["terms"]
    size = len(terms["varying"])
    intercept = terms["intercept"]
    for name, reported in posterior["reported"].items():
        # A user replaced such a quantity, or sampled a site that happens to have its name.
        if name in joint["overrides"] or name in posterior["anchor"]["values"]:
            continue
        if name.endswith("relevance") and dims[name] == ("feature",):
            sites = {
                "feature_scale": _Site(name.removesuffix("relevance") + "feature_scale", (size,))
            }
            yield _Built(name, (size,), sites, intercept)
        elif name.endswith(("covariance", "drift")) and dims[name][-1:] == ("feature_2",):
            prefix = name.removesuffix("drift" if name.endswith("drift") else "covariance")
            clusters = np.shape(reported)[:-2]
            sites = {
                role: _Site(site, clusters + (size,) * (len(dims[site]) - len(clusters)))
                for role in ("intercept_scale", "slope_scale", "covariance_shape")
                if (site := prefix + role) in dims
            }
            yield _Built(name, np.shape(reported), sites, intercept)


def _learned_values(posterior: Document, values: Document, draws: tuple[int, ...] = ()) -> Document:
    """Return the values with each built quantity in place of its hyperparameters.

    A hyperparameter to which the user gave a prior is part of the user's model, and stays.
    """
    overrides = posterior["joint"]["overrides"]

    def value_of(site: _Site) -> np.ndarray:
        if site.name in values:
            return np.asarray(values[site.name])
        return np.broadcast_to(overrides[site.name], site.shape)

    result = values
    for built in _built_quantities(posterior):
        site_values = {site.name: value_of(site) for site in built.sites.values()}
        result = without(result, *(name for name in site_values if name not in overrides))
        value = np.broadcast_to(built.value(site_values), draws + built.shape)
        result[f"{built.name}_std"] = value.copy()
    return result


def _signature(posterior: Document) -> Document:
    """Return the saved log densities, with the point at which format 1 computed them.

    It set each site to fixed numbers in unconstrained space. `probe` still does so for any site
    that the point leaves out, so the point has only the built quantities.
    """
    densities = posterior["joint"]["signature"]
    overrides = posterior["joint"]["overrides"]
    point = {}
    for built in _built_quantities(posterior):
        site_values = {}
        for site in built.sites.values():
            is_factor = len(site.shape) == len(built.shape) > 1
            value = _probed_value(site.shape, overrides.get(site.name), is_factor)
            if value is not None:
                site_values[site.name] = value
        if len(site_values) < len(built.sites):
            # The point is unknown, so of the prior only the names of its sites can be checked.
            densities = {name: x if name == "y" else None for name, x in densities.items()}
        else:
            point[f"{built.name}_std"] = np.broadcast_to(built.value(site_values), built.shape)
    return {"point": point, "log_densities": densities}


def _probed_value(shape: tuple[int, ...], override: object, is_factor: bool) -> np.ndarray | None:
    """Return where format 1 probed a hyperparameter, unless the user changed its support."""
    if isinstance(override, np.ndarray):
        return np.broadcast_to(override, shape)
    if override is not None and getattr(override, "support", None) is not constraints.positive:
        return None
    if not is_factor:
        return np.exp(_wave(shape))
    size = shape[-1]
    rows, columns = np.tril_indices(size, -1)
    unconstrained = _wave((*shape[:-2], len(rows) + size))
    unit_lower = np.broadcast_to(np.eye(size), shape).copy()
    unit_lower[..., rows, columns] = unconstrained[..., :-size]
    return np.exp(unconstrained[..., -size:, None]) * unit_lower


def _wave(shape: tuple[int, ...]) -> np.ndarray:
    return np.sin(1.0 + np.arange(math.prod(shape))).reshape(shape) / 2


# The data.


def _reader(old: Document) -> Document:
    if old["type"] == "mapped_reader":
        features = old["features"]
        kernels = [
            {"kind": "linear" if x["type"] == "linear_kernel" else "rbf", **without(x, "type")}
            for x in features["kernels"]
        ]
        return {
            "kind": "kernel features",
            "inputs": _reader(old["source"]),
            "features": {
                "input_terms": _terms(features["source"]),
                "kernels": kernels,
                **_take(features, "points > example_inputs", "used > used_by_cluster"),
            },
        }
    terms = {"terms": _terms(old["terms"])}
    if old["type"] == "formula_reader":
        return terms | {
            "kind": "formula",
            **_take(old, "formula", "groups", "weights_column", "offset_column", "trials_column"),
            **_take(old, "needs_offset_array", "needs_trials_array"),
            **migrate_formula(old),
        }
    varying = terms | {"varying": _matrix(old["x"])}
    if old["type"] == "multi_output_reader":
        return varying | {"kind": "multi-output arrays", "outputs": old["outputs"]}
    return varying | {
        "kind": "arrays",
        "common": _maybe(_matrix, old["common"]),
        **_take(old, "has_offset", "has_trials"),
    }


def _terms(old: Document) -> Document:
    return _take(old, "varying", "common", "intercept", "display_order")


def _labelled(old: tuple[object, ...] | None, *keys: str) -> Document | None:
    return None if old is None else dict(zip(keys, old, strict=True))


def _matrix(old: Document) -> Document:
    return _take(old, "argument", "names", "source > frame_columns", "is_sparse")


def _context(old: Document) -> Document:
    return {
        **_take(old, "levels > ordered_labels", "covariates"),
        **_take(old, "centre > covariate_centres", "scale > covariate_scales"),
        "period": _labelled(old["period"], "start", "span"),
    }


def _batch(old: Document) -> Document:
    table = _take(old["table"], "design", "row", "task", "labels", "weights", "offset", "trials")
    table |= _take(old["table"], "levels > ordered_labels", "kept > is_complete")
    return {"table": table, "response": old["y"]}


def _run(old: Document) -> Document:
    return without(old, "type") | {"stop_reason": old["stop_reason"]["name"].lower()}


# The posterior of the gram solver.


def _gram_posterior(old: Document) -> Document:
    estimate, statistics = old["anchor"], old["memory"]
    section = {
        "shared": old["reported"],
        "population": _take(old["population"], "mean", "sd"),
        "learned": {
            "values": _learned_values(old, estimate["values"]),
            "bound": estimate["bound"],
            "traits": _traits(estimate["outline"], old["reported"]),
            "atoms_for_new_task": _atom_sites(estimate["kept"]),
        },
        "likelihood_parameters": _likelihood_parameters(old["params"]),
        "common": _take(old["common"], "mean", "root > covariance_root"),
        "tasks": _take(
            old["tasks"],
            *("log_shares > log_responsibilities", "mean", "cov > covariance"),
            *("with_common > covariance_with_common", "tally > likelihood_statistics", "local"),
        ),
        "sufficient_statistics": {
            "gram": _take(
                statistics["tasks"], "square > varying", "cross > with_common_and_response"
            ),
            **_take(statistics, "level > log_likelihood_constant", "tally > likelihood_statistics"),
            "atoms": _atom_sites(statistics["kept"]),
            "variational": statistics["families"]
            and [_maybe(_variational, state) for state in statistics["families"]],
        },
    }
    if old["type"] == "gaussian_posterior":
        free = estimate["outline"]["free"]
        return section | {
            "kind": "gaussian",
            "linear_covariance_root": old["root"],
            "linear_sites": [_take(site, "name", "shape") for site in free if site["linear"]],
        }
    if old["type"] == "point_posterior":
        return section | {"kind": "mode", "vacant_components": old["vacant"]}
    return section | {
        "kind": "draws",
        "learned_draws": _learned_values(old, old["values"], old["tasks"]["mean"].shape[:1]),
        **_take(old, "quantities > shared_draws", "num_chains", "seed"),
    }


def _traits(old: Document, reported: Document) -> Document:
    return {
        "dimensions": {name: dims for name, dims in old["dims"] if name in reported},
        "reads": sorted(old["reads"]),
        **_take(old, "components", "copies > matrices_per_task", "generic > needs_generic_step"),
        **_take(old, "exact > is_gaussian", "by_task > differs_by_task", "coupled > couples_tasks"),
        **_take(old, "paddable > allows_padding", "extends > allows_new_tasks", "learns_average"),
        "has_atoms": any(site["integrated"] for site in old["free"]),
    }


def _atom_sites(old: list[tuple[object, ...] | None] | None) -> object:
    return old and [_labelled(sites, "precision", "shift") for sites in old]


def _variational(old: Document) -> Document:
    if old["type"] == "guess":
        return {"kind": "local gaussian", **_take(old, "mean", "root > covariance_root")}
    return {"kind": "source sites", **_take(old, "precision", "shift")}


def _likelihood_parameters(old: object) -> object:
    if not isinstance(old, dict):
        return old
    kind = {"noise": "noise", "noise_pool": "noise per task", "likelihood_sites": "custom"}
    return {
        "kind": kind[old["type"]],
        "response_scale": old["unit"],
        **without(old, "type", "unit"),
    }


# The posteriors of the wide and penalised solvers.


def _row_posterior(old: Document) -> Document:
    section = {
        "shared": old["reported"],
        "likelihood_parameters": _likelihood_parameters(old["params"]),
        "observations": without(old["cells"], "type", "y") | {"response": old["cells"]["y"]},
    }
    if old["type"] == "selection":
        return section | {"kind": "penalised", "coefficients": old["mean"]}
    if old["type"] == "wide_mode":
        return section | {
            "kind": "wide mode",
            "coefficients": old["mean"],
            "population": _take(old["average"], "mean", "sd"),
            "search": _take(old["settings"], "max_steps", "tolerance"),
            "column_modes": old["frozen"]["shared"],
            "gaussian": without(_row_posterior(old["empirical"]), "kind"),
        }
    homes = old["homes"]
    return section | {
        "kind": "wide gaussian",
        **_take(old, "own > deviation_means", "weights > column_weights", "used > terms_in_use"),
        "fitted": _wide_fitted(old["frozen"]),
        "task_covariances": {
            "covariances": list(map(_wide_covariance, homes["spreads"])),
            **_take(homes, "spread > covariance_of_task", "place > position_of_task"),
        },
    }


def _wide_fitted(old: Document) -> Document:
    variances, state = old["variances"], old["state"]
    layers, is_slope = variances["layers"], variances["slopes"]
    num_varying = int((is_slope | variances["intercept"]).sum())
    distributions = _take(layers, "mean", "own > deviation", "basis")
    distributions = {key: x and x["name"].lower() for key, x in distributions.items()}
    deviations, logs = old["spread"]["prior"]["own"][:1], None
    if distributions["deviation"] == "laplace":
        deviations = np.where(is_slope, np.exp(2 * state["slope_scale"]), deviations)
        logs = state["own"]
    return {
        "layers": distributions | _take(layers, "rank", "exponent"),
        "coordinates": {
            "num_varying": num_varying,
            "prior_mean": np.zeros(len(is_slope)),
            "terms": np.arange(num_varying, len(is_slope)),
            "prior_root": np.eye(len(is_slope) - num_varying),
        },
        "is_slope": is_slope,
        "is_laplace": is_slope,
        "sources_at_mode": variances["at_mode"],
        "deviation_variances": deviations,
        "log_relative_deviation_variances": logs,
        "log_noise_sd": state.get("noise_sd"),
        **_take(old, "shared > column_means", "own > deviation_means"),
        "covariance": _wide_covariance(old["spread"]),
        "gaussian_sites": _take(old["sites"], "precision", "shift"),
        "mean_site_precision": old["typical_precision"],
    }


def _wide_covariance(old: Document) -> Document:
    columns = old["columns"]
    prior = _take(old["prior"], "shared > columns", "own > deviations", "weights > column_weights")
    if old["type"] == "diagonal_spread":
        return {
            "kind": "diagonal",
            "prior_variances": prior,
            "columns": _take(columns, "prior > prior_variances", "precision > data_precisions"),
            "shrinkage": old["kept"],
        }
    return {
        "kind": "n by n",
        "prior_variances": prior,
        "columns": {
            "rows": _take(columns["whole"], "design", "slopes > is_slope"),
            **_take(columns, "prior > prior_variances", "middles > dual_precisions"),
        },
        "tasks": {k: _take(x, "rows", "middle > dual_precision") for k, x in old["views"].items()},
    }


# Topic fits and detectors.


def _vocabulary(old: Document) -> Document:
    return {"words": old["words"], "columns": _matrix(old["matrix"])}


def _topic_fit(old: Document) -> Document:
    posterior = old["posterior"]
    kinds = {"dirichlet_proportions": "dirichlet", "logistic_normal_proportions": "logistic normal"}
    proportions = {"kind": kinds[posterior["law"]["type"]], "num_topics": posterior["law"]["size"]}
    if posterior["type"] == "sampled_topics":
        section = {"kind": "draws", "draws": posterior["kept"]}
    else:
        estimate = _take(posterior["estimate"], "shapes > topic_concentrations", "shared")
        estimate |= _take(posterior["estimate"], "local > documents", "log_evidence")
        section = {"kind": "variational", "estimate": estimate, "lengths": posterior["lengths"]}
    return {
        "kind": "topic fit",
        **_take(old, "title", "labels", "lengths", "counts"),
        **_take(old, "rows > fitted_documents", "seen > words_in_use"),
        "engine": _public(old["engine"]),
        "vocabulary": _vocabulary(old["vocabulary"]),
        "posterior": section | {"proportions": proportions},
        "run": _run(old["outcome"]),
    }


def _detector(old: Document) -> Document:
    learned, clusters = old["learned"], old["clusters"]
    rules = learned["rules"]
    return {
        "kind": "detector",
        "learned": {
            **_take(learned, "frequencies", "validation"),
            "settings": without(learned["settings"], "type"),
            "vocabulary": _vocabulary(learned["vocabulary"]),
            "rules": without(rules, "type") | {"rate": _take(rules["rate"], "a", "b", "c")},
        },
        "num_seen": old["num_seen"],
        "clusters": {
            **_take(clusters, "sizes", "lengths", "num_added"),
            "word_counts": _word_counts(clusters["postings"]),
            "count_scales": clusters["postings"]["scales"],
        },
    }


def _word_counts(old: Document) -> sparse.csr_array:
    """Return words by clusters. Format 1 gave each word a range of two arrays with gaps."""
    sizes = old["sizes"]
    starts = np.append(0, sizes.cumsum())
    places = np.arange(starts[-1]) + (old["starts"] - starts[:-1]).repeat(sizes)
    entries = old["counts"][places], old["clusters"][places], starts
    matrix = sparse.csr_array(entries, (len(sizes), len(old["scales"])))
    matrix.check_format(full_check=True)
    return matrix
