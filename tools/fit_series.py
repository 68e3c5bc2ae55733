"""Fits the Chebyshev series of the special functions with mpmath.

python tools/fit_series.py | clang-format --assume-filename=fits.h > src/ops/special/fits.h
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
from mpmath import besseli, besselj, besselk, bessely, exp, log, mpf, pi, sqrt

mp.mp.dps = 60
NODES = 64
TOLERANCE = mpf(2) ** -56
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)

Function = Callable[[mpf], mpf]


@dataclass
class Fit:
    name: str
    meaning: str
    low: float
    high: float
    function: Function

    def terms(self) -> list[mpf]:
        angles = [pi * (k + 0.5) / NODES for k in range(NODES)]
        middle, radius = (mpf(self.high) + self.low) / 2, (mpf(self.high) - self.low) / 2
        values = [self.function(middle + radius * mp.cos(angle)) for angle in angles]
        terms = [
            mp.fdot(values, [mp.cos(n * angle) for angle in angles]) * (2 if n else 1) / NODES
            for n in range(NODES)
        ]
        while abs(terms[-1]) < TOLERANCE * abs(terms[0]):
            terms.pop()
        assert len(terms) < NODES - 4, f"{self.name} has not converged"
        return terms

    def source(self) -> str:
        terms = ", ".join(repr(float(term)) for term in self.terms())
        return (
            f"/// {self.meaning}\n"
            f"inline const Series k{self.name}{{{self.low!r}, {self.high!r}, {{{terms}}}}};\n"
        )


def of_root(function: Function) -> Function:
    return lambda square: function(sqrt(square))


def of_reciprocal(function: Function) -> Function:
    return lambda reciprocal: function(1 / reciprocal)


def weighted_erfcx(t: mpf) -> mpf:
    x = 4 / t - 4
    return (1 + 2 * x) * exp(x * x) * mp.erfc(x)


def erfinv_ratio(w: mpf) -> mpf:
    x = sqrt(-mp.expm1(-w))
    log_tail = -w - log(1 + x)
    return mp.findroot(lambda y: log(mp.erfc(y)) - log_tail, sqrt(w)) / x


def stirling_remainder(x: mpf) -> mpf:
    return x * (mp.loggamma(x) - (x - 0.5) * log(x) + x - log(2 * pi) / 2)


def uniform_term(k: int) -> Function:
    def term(mu: mpf) -> mpf:
        eta = mp.sign(mu) * sqrt(2 * (mu - mp.log1p(mu)))
        in_mu = [[1], [-1, -1, -1 / mpf(12)], [3, 5, 25 / mpf(12), 1 / mpf(12), 1 / mpf(288)]][k]
        return mp.polyval([*in_mu, 0], 1 / mu) + [-1, 1, -3][k] / eta ** (2 * k + 1)

    return term


def hankel_amplitude(order: int, x: mpf) -> mp.mpc:
    phase = x - (2 * order + 1) * pi / 4
    return mp.mpc(besselj(order, x), bessely(order, x)) * sqrt(pi * x / 2) * mp.expj(-phase)


def airy_amplitude(zeta: mpf) -> mp.mpc:
    x = mp.cbrt(1.5 * zeta) ** 2
    wave = mp.mpc(mp.airyai(-x), -mp.airybi(-x))
    return wave * sqrt(pi * sqrt(x)) * mp.expj(pi / 4 - zeta)


def airy_decay(zeta: mpf) -> mpf:
    x = mp.cbrt(1.5 * zeta) ** 2
    return mp.airyai(x) * exp(zeta) * sqrt(sqrt(x))


def bessel_fits(n: int) -> list[Fit]:
    over_x = " / x" if n else ""
    times_x = "x " if n else ""

    def near(name: str, meaning: str, reach: int, function: Function) -> Fit:
        return Fit(f"{name}{n}Near", f"{meaning}, in x^2", 0, reach**2, of_root(function))

    def far(name: str, meaning: str, start: int, function: Function) -> Fit:
        return Fit(f"{name}{n}Far", f"{meaning}, in 1 / x", 0, 1 / start, of_reciprocal(function))

    def regular_y(x: mpf) -> mpf:
        return (bessely(n, x) - 2 / pi * log(x) * besselj(n, x)) * x**n

    def regular_k(x: mpf) -> mpf:
        return (besselk(n, x) + (-1) ** n * log(x / 2) * besseli(n, x)) * x**n

    def scaled_i(x: mpf) -> mpf:
        return besseli(n, x) * exp(-x)

    return [
        near("J", f"J{n}(x){over_x}", 4, lambda x: besselj(n, x) / x**n),
        near("Y", f"{times_x}(Y{n}(x) - 2 log(x) J{n}(x) / pi)", 4, regular_y),
        far("P", f"Hankel's P{n}(x)", 4, lambda x: hankel_amplitude(n, x).real),
        far("Q", f"Hankel's Q{n}(x) x", 4, lambda x: hankel_amplitude(n, x).imag * x),
        Fit(
            f"I{n}Near",
            f"(1 + x) exp(-x) I{n}(x){over_x}",
            0,
            8,
            lambda x: (1 + x) * scaled_i(x) / x**n,
        ),
        far("I", f"sqrt(x) exp(-x) I{n}(x)", 8, lambda x: sqrt(x) * scaled_i(x)),
        near("K", f"{times_x}(K{n}(x) {'+-'[n]} log(x / 2) I{n}(x))", 1, regular_k),
        far("K", f"sqrt(x) exp(x) K{n}(x)", 1, lambda x: sqrt(x) * exp(x) * besselk(n, x)),
    ]


FITS = [
    Fit("Erfcx", "(1 + 2 x) erfcx(x), in 4 / (4 + x)", 0, 1, weighted_erfcx),
    Fit("ErfinvNear", "erfinv(x) / x, in w = -log(1 - x^2)", 0, 6, erfinv_ratio),
    Fit(
        "ErfinvFar",
        "erfinv(x) / (x sqrt(w)), in w^(-1/4)",
        0.1875,
        0.640625,
        lambda v: erfinv_ratio(v**-4) * v**2,
    ),
    Fit(
        "LgammaNear",
        "lgamma(x) / ((x - 1) (x - 2))",
        1,
        3,
        lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)),
    ),
    Fit(
        "LgammaFar",
        "x times the remainder of Stirling's formula, in 1 / x^2",
        0,
        0.125,
        of_root(of_reciprocal(stirling_remainder)),
    ),
    Fit(
        "DigammaNear",
        "x digamma(x) / (x - r), where r is its positive root",
        1,
        3,
        lambda x: x * mp.digamma(x) / (x - DIGAMMA_ROOT),
    ),
    Fit(
        "DigammaFar",
        "x^2 (log(x) - 1 / (2 x) - digamma(x)), in 1 / x^2",
        0,
        0.125,
        of_root(of_reciprocal(lambda x: x * x * (log(x) - 0.5 / x - mp.digamma(x)))),
    ),
    Fit("LogGap", "(x - log(1 + x)) / x^2", -0.5, 0.5, lambda x: (x - mp.log1p(x)) / x**2),
    *(
        Fit(f"Temme{k}", f"Temme's coefficient c{k}, in x / a - 1", -0.5, 0.5, uniform_term(k))
        for k in range(3)
    ),
    *bessel_fits(0),
    *bessel_fits(1),
    Fit("AiryNear", "Ai(x)", -4, 1.5, mp.airyai),
    Fit(
        "AiryDecay",
        "x^(1/4) exp(z) Ai(x), in 1 / z, where z = 2 |x|^(3/2) / 3",
        0,
        0.82,
        of_reciprocal(airy_decay),
    ),
    Fit(
        "AiryP",
        "P, in 1 / z, where sqrt(pi) x^(1/4) Ai(-x) = P cos(z - pi / 4) - Q sin(z - pi / 4)",
        0,
        0.1875,
        of_reciprocal(lambda zeta: airy_amplitude(zeta).real),
    ),
    Fit(
        "AiryQ",
        "Q z, in 1 / z",
        0,
        0.1875,
        of_reciprocal(lambda zeta: airy_amplitude(zeta).imag * zeta),
    ),
]

if __name__ == "__main__":
    print("// Chebyshev series, written by tools/fit_series.py.\n#pragma once\n")
    print('#include "ops/special/series.h"\n\nnamespace wholeop::ops::special {\n')
    print("// NOLINTBEGIN(modernize-use-std-numbers)\n")
    print("\n".join(fit.source() for fit in FITS))
    print("// NOLINTEND(modernize-use-std-numbers)\n")
    print("}  // namespace wholeop::ops::special")
