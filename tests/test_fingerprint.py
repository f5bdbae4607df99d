"""The key under which a user's function is cached."""

from functools import partial

import mtl_ppl as mtl
from mtl_ppl.support.fingerprint import fingerprint


def test_a_users_function_is_read_and_the_librarys_is_not():
    def with_rank(rank):
        return lambda space: partial(mtl.parts.basis, rank=rank)(space)

    assert fingerprint(with_rank(1)) == fingerprint(with_rank(1)) != fingerprint(with_rank(2))
    assert fingerprint(mtl.parts.basis) is mtl.parts.basis
