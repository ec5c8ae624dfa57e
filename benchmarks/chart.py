"""Each server's best throughput, as bars."""

_NAMES = {"tripod": "Tripod", "litserve": "LitServe", "mosec": "mosec", "fastapi": "FastAPI and torch"}


def chart(results):
    parts, y = [], 0
    for title, rows in results.items():
        rates = {}
        for row in sorted(rows, key=lambda row: -row["rate"]):
            way = row["setting"].partition("=")[2] if row["server"] == "tripod" else ""
            rates.setdefault(_NAMES[row["server"]] + (way and f", {way}"), row["rate"])
        y += 30
        parts.append(f'<text x="14" y="{y}" font-weight="600">{title}: requests a second</text>')
        for name, rate in rates.items():
            y += 22
            width, colour = 420 * rate / max(rates.values()), "#1d64c4" if name.startswith("Tripod") else "#a9b3c1"
            parts.append(
                f'<text x="140" y="{y}" text-anchor="end">{name}</text>'
                f'<rect x="148" y="{y - 13}" width="{width:.0f}" height="17" rx="2" fill="{colour}"/>'
                f'<text x="{width + 154:.0f}" y="{y}">{rate:.{0 if rate >= 100 else 1}f}</text>'
            )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="630" height="{y + 20}" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
