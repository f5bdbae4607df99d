"""The public face of saved fits. `storage` knows every class, so it is imported only when used."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from mtl_ppl.support.messages import require_flag


class Savable(ABC):
    """Something that `load` can read back."""

    def save(self, path: str | os.PathLike[str], *, rows: bool = False) -> None:
        """Write one netCDF file, which `mtl_ppl.load` reads in this release and every later one.

        The file holds no code, and by default no training rows. It does hold the tasks' labels
        and a summary of each task, from which the rows of a very small task can be worked out.
        A file that is already there is replaced only once the new one is complete.

        Args:
            path: Where to write, such as "schools.nc".
            rows: Whether to store the training rows too. After a load they are needed only for
                `leave_one_task_out`, for ArviZ's groups that have a value per row, and to adapt
                a known task of wide data.
        """
        from mtl_ppl.storage.fits import write  # noqa: PLC0415

        require_flag("rows", rows)
        write(self._to_save(rows), path)

    @abstractmethod
    def _to_save(self, rows: bool) -> "Savable":
        """Return what to write: this, with or without its training rows."""


def load(
    path: str | os.PathLike[str],
    prior: Any = None,
    likelihood: Any = None,
    *,
    priors: Mapping[str, Any] | None = None,
    formula: str | None = None,
) -> Any:
    """Return the `Fit`, `TopicFit` or `Detector` that `save` wrote. No code in the file is run.

    Your own functions are not in the file, so pass them again. An error says which are missing,
    or that one is not the function that was fitted.

    Args:
        path: The file.
        prior: A custom prior, or a `Mixture` that has one, as the model was given it.
        likelihood: A custom `Likelihood`, or its function.
        priors: The model's `priors`, if any of them is a distribution of your own making.
        formula: The formula, if it does more than arithmetic and the usual transforms. Passing it
            says that you trust it.
    """
    from mtl_ppl.storage.fits import read  # noqa: PLC0415

    return read(path, prior, likelihood, priors, formula)
