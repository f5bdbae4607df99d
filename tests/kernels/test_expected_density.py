"""The expected log density of a source's prior, against SciPy's adaptive quadrature."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

from mtl_ppl.families.expected_density import expected_log_density
from mtl_ppl.families.side_by_side import SideBySide


@pytest.mark.parametrize("mean", [-6.0, 0.0, 0.4])
@pytest.mark.parametrize("sd", [0.01, 1.0])
def test_each_source_gets_the_integral_of_its_own_density(mean, sd):
    def integral(prior):
        value, _ = integrate.quad(
            lambda z: stats.norm.pdf(z) * prior.logpdf(mean + sd * z),
            -9,
            9,
            points=[np.clip((prior.median() - mean) / sd, -8, 8)],
        )
        return value

    with jax.enable_x64(True):
        sources = SideBySide([dist.Laplace(0.3, 2.0), dist.StudentT(4.0)], [2, 1])
        found = expected_log_density(sources, np.full((1, 3), mean), np.full((1, 3), sd**2))
    expected = [integral(stats.laplace(0.3, 2.0))] * 2 + [integral(stats.t(4))]
    np.testing.assert_allclose(np.asarray(found)[0], expected, rtol=1e-6)
