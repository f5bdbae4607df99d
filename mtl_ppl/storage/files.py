"""Write a document to a file, and read one from a file of any format version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtl_ppl.storage import distributions, format1, netcdf, values
from mtl_ppl.storage.manifest import Reader, UnsavableError, Writer
from mtl_ppl.storage.tables import Document

VALUE_TYPES = [*values.TYPES, *distributions.TYPES]


def is_savable(value: object) -> bool:
    """Whether the value is plain data that a file can hold."""
    try:
        Writer(VALUE_TYPES).node(value)
    except UnsavableError:
        return False
    return True


def write_document(path: str | os.PathLike[str], document: Document) -> None:
    """Write the file, or leave whatever is at the path as it was."""
    writer = Writer(VALUE_TYPES)
    manifest = writer.node(document)
    netcdf.write(Path(path).expanduser(), manifest, writer.arrays)


def read_document(path: str | os.PathLike[str]) -> Document:
    """Return the file's document, in the current format."""
    contents = netcdf.read(Path(path).expanduser())
    with refusing_malformed(path):
        document = Reader(VALUE_TYPES, contents.arrays).value(contents.manifest)
        if not isinstance(document, dict):
            raise TypeError("the manifest is not a JSON object")
        return format1.migrate(document) if contents.version == 1 else document


@contextmanager
def refusing_malformed(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the errors that a document of the wrong structure causes into one that says so."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(
            f"{path} does not hold a fit as mtl_ppl saves them, or does not go with the "
            f"functions passed ({type(error).__name__}: {error})."
        ) from error
