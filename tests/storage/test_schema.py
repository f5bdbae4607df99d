"""The schema covers every saved class, and documents do not depend on the library's internals."""

import gc
import inspect
import json

import h5netcdf
import numpy as np
import pytest
import released

import mtl_ppl as mtl
from mtl_ppl.storage import files, netcdf
from mtl_ppl.storage.tables import Record
from mtl_ppl.unsupervised import _schema  # noqa: F401  (it defines records)

CURRENT = released.FOLDER / f"version-{netcdf.VERSION}"
RECORDS = [value for value in gc.get_objects() if type(value) is Record]


def test_every_field_of_a_saved_class_is_written_or_declared_derived():
    unhandled = {
        f"{record.cls.__name__}.{field}"
        for record in RECORDS
        for field in inspect.signature(record.cls).parameters
        if field not in record.attributes
    }
    assert RECORDS
    assert not unhandled


def test_every_private_class_is_pinned_by_a_released_file(monkeypatch):
    built = set()
    read = Record.read

    def noting(record, section, /, **derived):
        built.add(record.cls)
        return read(record, section, **derived)

    monkeypatch.setattr(Record, "read", noting)
    for name, case in released.CASES.items():
        mtl.load(CURRENT / f"{name}.nc", **case.passed or {})
    assert {record.cls.__name__ for record in RECORDS if record.cls not in built} <= {*mtl.__all__}


def keys_in(node, path=""):
    if isinstance(node, dict):
        for key, item in node.items():
            yield f"{path}/{key}"
            yield from keys_in(item, f"{path}/{key}")
    elif isinstance(node, list | tuple):
        for item in node:
            yield from keys_in(item, path)


@pytest.mark.parametrize("name", ["atoms", "curves", "evolving", "mixture", "calls_zoo"])
def test_a_file_holds_covariances_and_not_their_hyperparameters(name):
    for path in released.FOLDER.glob(f"*/{name}.nc"):
        document = files.read_document(path)
        keys = {*keys_in(document["posterior"]), *keys_in(document["model"]["signature"])}
        hyperparameters = ("intercept_scale", "slope_scale", "covariance_shape", "feature_scale")
        assert not [key for key in keys if key.endswith(hyperparameters)]
        assert [key for key in keys if key.endswith(("covariance_std", "drift_std"))]


@pytest.mark.parametrize("folder", ["version-1", CURRENT.name])
def test_the_rows_of_the_linear_covariance_are_labelled(folder):
    posterior = files.read_document(released.FOLDER / folder / "atoms.nc")["posterior"]
    sites = posterior["linear_sites"]
    assert [site["name"] for site in sites] == ["common_std", "mean_std"]
    assert sum(np.prod(site["shape"]) for site in sites) == len(posterior["linear_covariance_root"])


def test_an_unknown_key_is_refused(tmp_path):
    document = files.read_document(CURRENT / "point.nc")
    document["model"]["prior"]["skew"] = 2.0
    files.write_document(tmp_path / "fit.nc", document)
    with pytest.raises(ValueError, match=r"does not hold a fit.*skew"):
        mtl.load(tmp_path / "fit.nc")


def test_the_manifest_reads_as_plain_json():
    with h5netcdf.File(CURRENT / "point.nc") as file:
        document = json.loads(file.attrs["manifest"])
    assert document["model"]["prior"] == {"kind": "Noisy", "covariance": "full"}
    assert (document["engine"]["kind"], document["solver"]) == ("MAP", "gram")
