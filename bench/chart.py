"""Draws speeds, relative to eager PyTorch's, as bars in an SVG file."""

import math
from xml.sax.saxutils import escape

COLOURS = {
    "eager": "#c9ced4",
    "tuned eager": "#9aa3ad",
    "tuned Inductor": "#e0a030",
    "wholeop": "#1f6fc4",
}
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 90, 50, 64, 16, 14


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def draw(title: str, speeds: dict[str, dict[str, float]]) -> str:
    """`speeds` has a group of bars for each workload."""
    longest = max(group[name] for group in speeds.values() for name in COLOURS)
    unit = (WIDTH - LEFT - RIGHT) / (math.ceil(2 * longest) / 2)
    pitch = len(COLOURS) * BAR + GAP
    height = TOP + len(speeds) * pitch
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        box(0, 0, WIDTH, height, "white"),
        text(12, 22, title, ' font-size="15" font-weight="bold"'),
    ]
    for index, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + 130 * index
        parts += [
            box(x, 36, 12, 12, colour),
            text(x + 17, 47, name),
        ]
    for row, (workload, group) in enumerate(speeds.items()):
        top = TOP + row * pitch
        parts.append(
            text(LEFT - 10, top + len(COLOURS) * BAR / 2 + 4, workload, ' text-anchor="end"')
        )
        for index, (name, colour) in enumerate(COLOURS.items()):
            y, length = top + index * BAR, unit * group[name]
            parts.append(box(LEFT, y, length, BAR - 2, colour))
            parts.append(text(LEFT + length + 5, y + BAR - 5, f"{group[name]:.2f}x"))
    return "\n".join([*parts, "</svg>\n"])
