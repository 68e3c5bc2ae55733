"""Special functions. tests/ops/test_accuracy.py measures their errors."""

import torch

from cases import POSITIVE, SPECIAL

DEGREES = torch.tensor([-1, 0, 1, 2.7, 5, 11])[:, None]
POINTS = torch.tensor([-1.5, -1, -0.3, 0, 0.25, 0.8, 1, 2])


def special(*names):
    return lambda *inputs: [getattr(torch.special, name)(*inputs) for name in names]


def chebyshev(prefix):
    return special(*(f"{prefix}chebyshev_polynomial_{kind}" for kind in "tuvw"))


DIFFERENTIABLE = {}

FORWARD = {
    "error_functions": (special("erfc", "erfcx", "erfinv", "ndtri", "log_ndtr"), SPECIAL),
    "gamma_functions": (special("gammaln", "digamma"), SPECIAL),
    "polygamma": (lambda x: [x.polygamma(n) for n in range(4)], POSITIVE - 2.05),
    "zeta": (torch.special.zeta, torch.tensor([0.5, 1, 1.5, 2, 3, 40])[:, None], SPECIAL[2:-1]),
    "incomplete_gamma": (special("gammainc", "gammaincc"), SPECIAL[1:, None], SPECIAL[1:]),
    "bessel": (
        special("bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "spherical_bessel_j0"),
        SPECIAL,
    ),
    "bessel_i": (special("i0", "i1", "i0e", "i1e", "modified_bessel_i0", "airy_ai"), SPECIAL),
    "bessel_k": (
        special(*(f"{kind}modified_bessel_k{n}" for kind in ("", "scaled_") for n in (0, 1))),
        SPECIAL,
    ),
    "chebyshev": (chebyshev(""), POINTS, DEGREES),
    "shifted_chebyshev": (chebyshev("shifted_"), POINTS, DEGREES),
    "other_polynomials": (
        special(
            "hermite_polynomial_h",
            "hermite_polynomial_he",
            "laguerre_polynomial_l",
            "legendre_polynomial_p",
        ),
        POINTS,
        DEGREES,
    ),
}
