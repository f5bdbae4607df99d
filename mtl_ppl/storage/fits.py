"""Save and load a fit, with whatever is code left out of the file and passed in again."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.encoding import Encoding
from mtl_ppl.data.formula import texts_of
from mtl_ppl.fit import Fit
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.likelihoods.custom import Likelihood
from mtl_ppl.model import read_overrides
from mtl_ppl.priors.base import as_prior
from mtl_ppl.storage import distributions, netcdf, probe, schema, values
from mtl_ppl.storage.formulas import untrusted
from mtl_ppl.storage.tree import Kind, Reader, UnsavableError, Writer, record
from mtl_ppl.support.messages import listing, warn
from mtl_ppl.support.saving import Savable

_PLAIN = [*values.KINDS, *distributions.KINDS, *schema.KINDS]
_JOINT = record("model", Joint)


@dataclass(frozen=True)
class _Absent:
    """Stands in a file for a part of the model that is code."""

    name: str


@dataclass(frozen=True)
class _Passed:
    """What the user vouches for."""

    prior: Any = None
    likelihood: Any = None
    priors: Mapping[str, Any] = field(default_factory=dict)
    formula: str | None = None

    def kinds(self) -> list[Kind]:
        return [
            *_PLAIN,
            record("absent", _Absent),
            _JOINT._replace(split=_split_model, build=self._model),
            Kind("encoding", Encoding, _split_encoding, self._encoding),
        ]

    def _model(self, signature: Any, prior: Any, likelihood: Any, **fields: Any) -> Joint:
        saved = fields["overrides"]
        if unknown := self.priors.keys() - saved.keys():
            raise ValueError(f"The saved model was given no prior for {listing(sorted(unknown))}.")
        fields["overrides"] = {
            name: _either(
                x, self.priors.get(name), f"priors={{{name!r}: ...}}", distributions.alike
            )
            for name, x in saved.items()
        }
        joint = _JOINT.build(
            prior=_either(prior, self.prior, "prior=...", lambda a, b: repr(a) == repr(b)),
            likelihood=_either(likelihood, self.likelihood, "likelihood=...", _same_likelihood),
            **fields,
        )
        if signature is not None:
            probe.require_same(joint, signature)
        return joint

    def _encoding(self, text: str, numeric: dict[str, bool], **fields: Any) -> Encoding:
        if self.formula is not None:
            if text not in texts_of(self.formula):
                raise ValueError(f"The saved formula has {text!r}, and the one passed does not.")
        elif code := untrusted(text, numeric):
            raise ValueError(
                f"The saved formula has {code!r}, which is more than arithmetic and the usual "
                "transforms, so it is not run on the word of a file. If it is yours, pass the "
                "whole formula again: load(path, formula=...)."
            )
        return Encoding.restore(text, numeric, **fields)


def _either(saved: Any, passed: Any, argument: str, same: Any) -> Any:
    """Return the saved part of a model, or if it is code, the one that was passed again."""
    if isinstance(saved, _Absent):
        if passed is None:
            raise ValueError(
                f"This fit used {saved.name}, which is code and so is not in the file. Pass it "
                f"again: load(path, {argument})."
            )
        return passed
    if passed is not None and not same(saved, passed):
        raise ValueError(f"{argument} differs from what the file has, {saved!r}. Leave it out.")
    return saved


def _same_likelihood(saved: BaseLikelihood, passed: BaseLikelihood) -> bool:
    # A saved one has learned its classes.
    return repr(saved) == repr(passed) or repr(saved).startswith(repr(passed)[:-1] + "levels")


def _split_model(joint: Joint) -> dict[str, Any]:
    def kept(part: Any, name: str) -> Any:
        try:
            Writer(_PLAIN).node(part)
        except UnsavableError:
            return _Absent(name)
        return part

    parts = {
        "prior": kept(joint.prior, f"the prior {joint.prior}"),
        "likelihood": kept(joint.likelihood, repr(joint.likelihood)),
        "overrides": {n: kept(x, f"a {type(x).__name__}") for n, x in joint.overrides.items()},
    }
    has_code = any(isinstance(part, _Absent) for part in parts.values())
    return _JOINT.split(joint) | parts | {"signature": probe.probe(joint) if has_code else None}


def _split_encoding(encoding: Encoding) -> dict[str, Any]:
    if code := untrusted(encoding.text, encoding.numeric):
        warn(
            f"{code!r} is more than arithmetic and the usual transforms, so loading this file will "
            "need the formula again: load(path, formula=...)."
        )
    return {name: getattr(encoding, name) for name in ("text", "numeric", "names", "learned")}


def write(fit: Savable, path: str | os.PathLike[str]) -> None:
    writer = Writer(_Passed().kinds())
    netcdf.write(Path(path).expanduser(), writer.node(fit), writer.arrays)


def read(
    path: str | os.PathLike[str], prior: Any, likelihood: Any, priors: Any, formula: str | None
) -> Savable:
    if not isinstance(likelihood, BaseLikelihood | None):
        likelihood = Likelihood(likelihood)
    prior = None if prior is None else as_prior(prior).as_of_now()
    passed = _Passed(prior, likelihood, read_overrides(priors, "priors"), formula)
    manifest, arrays = netcdf.read(Path(path).expanduser())
    try:
        fit = Reader(passed.kinds(), arrays).value(manifest)
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(
            f"{path} does not hold a fit as mtl_ppl saves them, or does not go with the "
            f"functions passed ({type(error).__name__}: {error})."
        ) from error
    if not isinstance(fit, Savable):
        raise ValueError(f"{path} does not hold a fit as mtl_ppl saves them.")
    if not isinstance(fit, Fit) and (prior or likelihood or priors or formula):
        raise ValueError(f"{path} holds a {type(fit).__name__}, which needs only the path.")
    return fit
