"""Elementary functions, division, integer arithmetic and products of vectors."""

import torch

from cases import INTEGERS, MASK, POSITIVE, SPECIAL, each

INSIDE = torch.linspace(-0.9, 0.9, 12).view(3, 4)
DIVISORS = torch.tensor([2, -3, 5, -1])
EXTREME = torch.cat([SPECIAL, torch.tensor([-3e38, -1e-30, 1e-30, 1e20, 3e38])])


def divisions(a, b):
    rounded = [a.div(b, rounding_mode=mode) for mode in (None, "trunc", "floor")]
    return [*rounded, a.fmod(b), a % b, a % 3, a.fmod(-2), 7 % b]


def shifts(i, by):
    left, right = i.clone(), i.clone()
    left <<= by
    right >>= 1
    return [i << by, i >> by, i << 2, 1 << by, i.byte() >> by.byte(), left, right]


def bits(x):
    return x.view(torch.int32)


DIFFERENTIABLE = {
    "circular": (each("asin", "acos", "atan", "tan", "atanh", "sinh", "cosh", "asinh"), INSIDE),
}

FORWARD = {
    "logarithms": (
        lambda x: [*each("log2", "log10", "exp2", "sinc")(x), (x + 1).acosh()],
        POSITIVE,
    ),
    "two_arguments": (
        each("atan2", "hypot", "logaddexp", "logaddexp2", "xlogy", "copysign", "fmax", "fmin"),
        (4,),
        POSITIVE,
    ),
    "vector_products": (
        lambda m, u, v: [m @ v, u @ u, v.vdot(v), u.addmv(m, v, beta=2), m.addr(u, v, alpha=-3)],
        (3, 4),
        (3,),
        (4,),
    ),
    "addbmm": (lambda c, a, b: c.addbmm(a, b, beta=0.5), (5,), (2, 3, 4), (2, 4, 5)),
    "elementary_edges": (
        each("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "log2", "log10"),
        EXTREME,
    ),
    "parts_of_floats": (
        lambda x: [*each("trunc", "frac", "isinf", "signbit", "angle", "exp2")(x), *x.frexp()],
        EXTREME,
    ),
    "two_argument_edges": (
        lambda x, y: [
            *each("atan2", "hypot", "logaddexp", "xlogy", "copysign", "fmax", "fmin")(x, y),
            torch.special.xlog1py(x, y),
            torch.rsub(x, y, alpha=0.5),
        ],
        EXTREME,
        EXTREME[:, None],
    ),
    "nextafter": (lambda x, y: bits(x.nextafter(y)), EXTREME[1:], EXTREME[1:, None]),
    "ldexp": (
        lambda x, n: [x.ldexp(n), x.ldexp(n / 8), n.ldexp(n % 3)],
        torch.tensor([0.0, 1e-30, -1.5, 1e30]).expand(3, 4),
        INTEGERS * 19,
    ),
    "round_decimals": (lambda x: [(x * 99).round(decimals=d) for d in (-1, 0, 2)], (3, 4)),
    "division_edges": (lambda a, b: [*divisions(a, b), a // b], SPECIAL, SPECIAL[:, None]),
    "integer_division": (lambda a, b: [*divisions(a, b), a // b, a // -2], INTEGERS, DIVISORS),
    "common_divisors": (each("gcd", "lcm"), INTEGERS * 6, INTEGERS[1] * 4),
    "integer_powers": (
        lambda i, m: [i**2, i**7, i**0, 3 ** (i * 9), i ** i[1], i.char() ** 5, m**True],
        INTEGERS,
        MASK,
    ),
    "shifts": (shifts, INTEGERS, torch.tensor([0, 3, 64, -1])),
    "cross": (lambda a, b: torch.linalg.cross(a, b, dim=1), (2, 3, 4), (1, 3, 4)),
    "polar": (lambda r, t: torch.polar(r, t).conj_physical(), POSITIVE, (3, 4)),
}
