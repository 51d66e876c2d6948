"""Self-contained HTML pages of scores and pictures."""

from collections.abc import Iterable, Sequence
from html import escape

METRICS = {"rmse": "RMSE (m)", "rel": "REL", "delta1": "δ1"}
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1320px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
table { display: block; overflow-x: auto }
th, td { padding: .25em .8em; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
img { max-width: 100% } figure { margin: .6em 0 } svg { width: 330px; font-size: 12px }
summary { cursor: pointer } .key { margin-right: 1.2em; white-space: nowrap }
"""
METHOD = (
    "Obstacle scores are shares of all bearings, and the others are per image, then averaged. "
    "Nothing is aligned in scale. Pixels without depth count as "
    "wrong in δ1 and are left out of the other scores. Black in a picture means no value."
)


def page(title: str, body: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>"
        f"<p>{METHOD}</p>{''.join(body)}</html>"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def figure(picture: str, caption: str) -> str:
    image = (
        f'<img alt="image, truth, depth and uncertainty" src="data:image/jpeg;base64,{picture}">'
    )
    return f"<figure><figcaption>{escape(caption)}</figcaption>{image}</figure>"
