"""A report as one HTML page. It has no script and loads nothing, and all text in it is escaped."""

from html import escape
from typing import Any

_STYLE = """
:root { color-scheme: light dark; --kernel: #2a9d6f; --kept: #3b7dd8; --decomposed: #d9822b; }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 72rem;
  padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin-top: 2rem; }
table { border-collapse: collapse; width: 100%; }
th, td { border-bottom: 1px solid #8884; padding: .3rem .6rem; text-align: left;
  vertical-align: top; }
.count { text-align: right; } code { font-size: .85em; overflow-wrap: anywhere; }
td:first-child code { overflow-wrap: normal; }
.scroll { overflow-x: auto; } svg { min-width: 48rem; width: 100%; }
svg text { fill: currentColor; font: 12px ui-monospace, monospace; } svg .lane { fill: #8881; }
.kernel { color: var(--kernel); fill: var(--kernel); }
.kept { color: var(--kept); fill: var(--kept); }
.decomposed { color: var(--decomposed); fill: var(--decomposed); }
"""
_FATES = {
    "kernel": "replaced by a kernel",
    "kept": "whole in the module, and run by its decomposition",
    "decomposed": "emitted as small ops",
}
_WIDTH, _LABELS, _LANE, _LONGEST_LABEL = 1100, 290, 20, 38


def page(report: dict[str, Any]) -> str:
    title = f"wholeop report: {escape(report['target'])}"
    legend = "<br>".join(f'<b class="{k}">■ {k}</b>: {text}' for k, text in _FATES.items())
    composites = [
        [
            f"<code>{escape(row['name'])}</code>",
            row["count"],
            f'<b class="{row["fate"]}">{row["fate"]}</b>',
            escape(row["reason"]),
            "<br>".join(f"<code>{n} &times; {escape(s)}</code>" for s, n in row["shapes"].items()),
        ]
        for row in report["composites"]
    ]
    fallbacks = [[f"<code>{escape(op)}</code>", n] for op, n in report["fallbacks"].items()]
    lost = [
        [escape(each["reason"]), each["count"], f"<code>{escape(each['line'])}</code>"]
        for each in report["lost"]
    ]
    syncs = [
        [escape(s["cause"]), s["count"], f"<code>{escape(s['line'])}</code>"]
        for s in report["syncs"]
    ]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<h2>The step</h2>
<p>Each mark is one composite, from left to right in the order of the program.</p>
{_picture(report["step"])}
<p>{legend}</p>
<h2>Composites</h2>
{_table(["Composite", "Count", "Fate", "Reason", "Shapes"], composites)}
<h2>Near misses and lost fusions</h2>
{_table(["Reason", "Count", "Line"], lost)}
<h2>Fallbacks to the CPU</h2>
{_table(["Op", "Count"], fallbacks)}
<h2>Syncs</h2>
{_table(["Cause", "Count", "Line"], syncs)}
</html>
"""


def _table(head: list[str], rows: list[list[Any]]) -> str:
    """The cells are HTML already. The second of each row is a count."""

    def row(tag: str, cells: list[Any]) -> str:
        first, count, *rest = cells
        others = "".join(f"<{tag}>{cell}</{tag}>" for cell in rest)
        return f'<tr><{tag}>{first}</{tag}><{tag} class="count">{count}</{tag}>{others}</tr>'

    body = "\n".join([row("th", head), *(row("td", cells) for cells in rows)])
    return f'<div class="scroll"><table>\n{body}\n</table></div>' if rows else "<p>None.</p>"


def _picture(step: list[dict[str, str]]) -> str:
    """One lane for each name."""
    if not step:
        return "<p>It has no composites.</p>"
    lanes = {name: i * _LANE for i, name in enumerate(dict.fromkeys(use["name"] for use in step))}
    pitch = min((_WIDTH - _LABELS - 2) / len(step), 40)
    parts = []
    for name, top in lanes.items():
        label = name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"
        parts.append(
            f'<rect class="lane" x="{_LABELS}" y="{top + 1}" '
            f'width="{_WIDTH - _LABELS}" height="{_LANE - 2}"/>'
            f'<text x="{_LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>'
        )
    for index, use in enumerate(step):
        parts.append(
            f'<rect class="{use["fate"]}" x="{_LABELS + index * pitch:.1f}" '
            f'y="{lanes[use["name"]] + 3}" width="{max(0.8 * pitch, 1.5):.1f}" '
            f'height="{_LANE - 6}">'
            f"<title>{index + 1}: {escape(use['name'])}</title></rect>"
        )
    box = f'viewBox="0 0 {_WIDTH} {len(lanes) * _LANE}" role="img" aria-label="The step"'
    return f'<div class="scroll"><svg {box}>\n' + "\n".join(parts) + "\n</svg></div>"
