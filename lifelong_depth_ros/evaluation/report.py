"""Self-contained HTML reports of an evaluation or a study."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from lifelong_depth_ros.evaluation.evaluate import Evaluation
from lifelong_depth_ros.metrics import format_score

Run = Mapping[str, Any]
METRICS = {"rmse": "RMSE (m)", "rel": "REL", "delta1": "δ1"}
MORE_METRICS = {
    "no_depth": "No depth",
    "scale": "Scale",
    "within_1_sigma": "Within 1σ",
    "within_1.96_sigma": "Within 1.96σ",
    "certain_half_rel": "REL, certain half",
    "ause": "AUSE",
}
COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000",
    "#888",
    "#7b3294",
)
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
    "Scores are per image, then averaged, with no scale alignment. Pixels without depth count as "
    "wrong in δ1 and are left out of the other scores. Black in a picture means no value."
)


def _page(title: str, body: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>"
        f"<p>{METHOD}</p>{''.join(body)}</html>"
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def _figure(picture: str, caption: str) -> str:
    image = (
        f'<img alt="image, truth, depth and uncertainty" src="data:image/jpeg;base64,{picture}">'
    )
    return f"<figure><figcaption>{escape(caption)}</figcaption>{image}</figure>"


def evaluation_report(evaluation: Evaluation) -> str:
    names = METRICS | MORE_METRICS
    row = [str(evaluation.frames), *(format_score(evaluation.scores[name]) for name in names)]
    heads = [(name, str(count)) for name, count in evaluation.environments.items()]
    return _page(
        f"Depth on {evaluation.source}",
        [
            _table(["Frames", *names.values()], [row]),
            "<h2>Heads used</h2>",
            _table(["Environment", "Frames"], heads),
            "<h2>Frames</h2>",
            *(_figure(picture, "") for picture in evaluation.panels),
        ],
    )


def results_table(runs: Sequence[Run]) -> tuple[list[str], list[list[str]]]:
    """The paper's table for runs of one order."""
    columns = [*runs[0]["final"], "mean"]
    header = [f"{column} {title}" for column in columns for title in METRICS.values()]
    rows = []
    for run in runs:
        groups = [*run["final"].values(), run["mean"]]
        scores = [format_score(group[metric]) for group in groups for metric in METRICS]
        verdict = "passes" if run["stages"][-1]["passed"] else "fails"
        rows.append([run["variant"], *scores, format_score(run["forgetting"]), verdict])
    return ["Strategy", *header, "Forgetting", "Check"], rows


def by_order(runs: Sequence[Run]) -> dict[str, list[Run]]:
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(" → ".join(run["order"]), []).append(run)
    return grouped


def _curves(runs: Sequence[Run], name: str, colours: Mapping[str, str]) -> str:
    order = runs[0]["order"]

    def x(stage: int) -> float:
        return 70 + 220 * stage / max(1, len(order) - 1)

    parts = [
        f'<text x="180" y="14" text-anchor="middle" font-weight="bold">δ1 on {escape(name)}</text>'
    ]
    for level in (0, 0.25, 0.5, 0.75, 1):
        y = 190 - 160 * level
        parts.append(
            f'<path d="M40 {y}H320" stroke="#ddd"/>'
            f'<text x="34" y="{y + 4}" text-anchor="end">{level}</text>'
        )
    parts += [
        f'<text x="{x(i)}" y="210" text-anchor="middle">after {escape(n)}</text>'
        for i, n in enumerate(order)
    ]
    for run in runs:
        colour, first = colours[run["variant"]], len(order) - len(run["stages"])
        stages = enumerate(run["stages"], first)
        points = [
            (x(i), 190 - 160 * s["scores"][name]["delta1"])
            for i, s in stages
            if name in s["scores"]
        ]
        line = " ".join(f"{across:.1f},{down:.1f}" for across, down in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{a:.1f}" cy="{d:.1f}" r="3.5" fill="{colour}"/>' for a, d in points]
    return f'<svg viewBox="0 0 330 220" role="img">{"".join(parts)}</svg>'


def study_report(runs: Sequence[Run], conditions: str) -> str:
    variants = dict.fromkeys(run["variant"] for run in runs)
    colours = {variant: COLOURS[index % len(COLOURS)] for index, variant in enumerate(variants)}
    body = [
        f"<p>{escape(conditions)} Forgetting is the mean fall in δ1 of the earlier "
        "environments since each was learned. Check is the verdict that a robot would have "
        "obeyed at the last stage.</p>"
    ]
    for title, group in by_order(runs).items():
        body += [f"<h2>{escape(title)}</h2>", _table(*results_table(group)), "<p>"]
        body += [
            f'<span class="key" style="color:{colours[r["variant"]]}">'
            f"● {escape(r['variant'])}</span> "
            for r in group
        ]
        body += ["</p>", *(_curves(group, name, colours) for name in group[0]["order"])]
        for run in group:
            figures = "".join(_figure(picture, name) for name, picture in run["panels"].items())
            opened = " open" * (run["variant"] == "lifelong")
            body.append(
                f"<details{opened}><summary>Pictures: {escape(run['variant'])}</summary>"
                f"{figures}</details>"
            )
    return _page("Lifelong depth study", body)
