"""The container: a JSON manifest and named arrays, as one netCDF-4 file."""

import io
import json
import math
import os
import secrets
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

import h5netcdf
import numpy as np

import mtl_ppl
from mtl_ppl.storage.manifest import Arrays
from mtl_ppl.support.limits import require_memory

FORMAT = "mtl_ppl"
VERSION = 2


class Contents(NamedTuple):
    """What a file holds."""

    version: int
    manifest: object  # parsed JSON
    arrays: Arrays


def write(path: Path, manifest: object, arrays: Arrays) -> None:
    """Write the file, or leave whatever is at the path as it was."""
    text = json.dumps(manifest, allow_nan=False, separators=(",", ":"))
    # The file is built in memory first, because HDF5 does not recover from a full disk.
    image = io.BytesIO()
    with h5netcdf.File(image, "w") as file:
        file.attrs["format"] = FORMAT
        file.attrs["format_version"] = VERSION
        file.attrs["created_by"] = f"mtl_ppl {mtl_ppl.__version__}"
        file.attrs["checksum"] = checksum(text, arrays)
        file.attrs["manifest"] = text
        for name, values in arrays.items():
            dims = {f"axis{axis}_{size}": size for axis, size in enumerate(values.shape)}
            file.dimensions.update({d: n for d, n in dims.items() if d not in file.dimensions})
            file.create_variable(name, tuple(dims), data=values)
    _replace(path.resolve(), image.getbuffer())


def _replace(path: Path, content: memoryview) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'fit.nc'}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to save {path.name} in.")
    draft = path.with_name(f".mtl_ppl-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> Contents:
    """Return the contents, or say why the file is not a complete file of this library."""
    with path.open("rb") as stream:
        try:
            with h5netcdf.File(stream, "r", phony_dims="sort") as file:
                attributes = dict(file.attrs)
                arrays = _arrays(file) if _is_readable(attributes) else {}
        except (OSError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"{path} is cut short or damaged, or is not a netCDF-4 file saved by mtl_ppl."
            ) from error
    if not _is_readable(attributes):
        raise ValueError(f"{path} {_why_unreadable(attributes)}")
    text = str(attributes.get("manifest"))
    if str(attributes.get("checksum")) != checksum(text, arrays):
        raise ValueError(f"{path} was damaged or edited after it was saved: its checksum is wrong.")
    return Contents(int(attributes["format_version"]), json.loads(text), arrays)


def _is_readable(attributes: dict[str, object]) -> bool:
    is_known = str(attributes.get("format_version")) in map(str, range(1, VERSION + 1))
    return str(attributes.get("format")) == FORMAT and is_known


def _why_unreadable(attributes: dict[str, object]) -> str:
    if str(attributes.get("format")) != FORMAT:
        return "is a netCDF file, but not a fit saved by mtl_ppl. Try xarray.open_dataset."
    return (
        f"has format version {attributes.get('format_version')}, and this release reads up to "
        f"{VERSION}. It comes from a newer release ({attributes.get('created_by')}), so upgrade."
    )


def _arrays(file: h5netcdf.File) -> Arrays:
    num_values = sum(math.prod(variable.shape) for variable in file.variables.values())
    require_memory(num_values, "Loading this file", "No fit that can be made is so large.")
    return {name: np.asarray(variable[...]) for name, variable in file.variables.items()}


def checksum(manifest: str, arrays: Arrays) -> str:
    """Return a checksum that detects accidental damage. Nothing relies on it for safety."""
    total = zlib.crc32(manifest.encode())
    for _, values in sorted(arrays.items()):
        total = zlib.crc32(np.ascontiguousarray(values).data, total)
    return f"{total:08x}"
