"""A bar chart as plain SVG. It has no background, and its colours read on white and on black."""

from html import escape

WIDTH, LABELS, LONGEST, ROW = 640, 190, 380, 26
ENLIST, OTHERS, TEXT = "#2f81f7", "#8c959f", "#767d86"


def bar_chart(bars: dict[str, float], heading: str, spec: str, caption: str) -> str:
    scale, height = LONGEST / (max(bars.values()) or 1), ROW * (len(bars) + 2) + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="{TEXT}">',
        f"<title>{escape(heading)}: {escape(caption)}</title>",
        f'<text x="{LABELS}" y="18" font-weight="bold">{escape(heading)}</text>',
    ]
    for row, title in enumerate(sorted(bars, key=bars.__getitem__, reverse=True), 1):
        top, length = ROW * row + 4, round(bars[title] * scale)
        colour = ENLIST if title.startswith("Enlist") else OTHERS
        lines += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(title)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="18" rx="2" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6}" y="{top + 14}">{bars[title]:{spec}}</text>',
        ]
    lines.append(f'<text x="{LABELS}" y="{height - 12}" font-size="11">{escape(caption)}</text>')
    return "\n".join([*lines, "</svg>\n"])
