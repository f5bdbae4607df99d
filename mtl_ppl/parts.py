"""The parts that the zoo's priors are made of, for use in priors of your own.

See `docs/custom-priors.md` for how they fit together.
"""

from mtl_ppl.priors.parts import *  # noqa: F403
from mtl_ppl.priors.parts import __all__ as __all__  # noqa: PLC0414
