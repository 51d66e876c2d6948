"""A study's tables and its page."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from lifelong_depth_ros.metrics import format_score
from lifelong_depth_ros.pages import METRICS, figure, page, table

Run = Mapping[str, Any]
COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #000 #888 #7b3294".split()  # noqa: SIM905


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
        body += [f"<h2>{escape(title)}</h2>", table(*results_table(group)), "<p>"]
        body += [
            f'<span class="key" style="color:{colours[r["variant"]]}">'
            f"● {escape(r['variant'])}</span> "
            for r in group
        ]
        body += ["</p>", *(_curves(group, name, colours) for name in group[0]["order"])]
        for run in group:
            figures = "".join(figure(picture, name) for name, picture in run["panels"].items())
            opened = " open" * (run["variant"] == "lifelong")
            body.append(
                f"<details{opened}><summary>Pictures: {escape(run['variant'])}</summary>"
                f"{figures}</details>"
            )
    return page("Lifelong depth study", body)
