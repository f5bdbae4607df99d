"""A check that needs JAX, and waits for the first call that needs JAX anyway."""

from collections.abc import Callable

import jax


class PostponedCheck:
    """Runs a check when it is called, or when a tree that holds it is given to JAX.

    Once the check has passed it is not run again. Until then it raises every time.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        self._check: Callable[[], None] | None = check

    def __call__(self) -> None:
        if (check := self._check) is not None:
            check()
            self._check = None


def _flatten(check: PostponedCheck) -> tuple[tuple[()], None]:
    check()
    return (), None


jax.tree_util.register_pytree_node(PostponedCheck, _flatten, lambda *_: PostponedCheck(_passed))


def _passed() -> None:
    """The check of a tree that JAX has put together again."""
