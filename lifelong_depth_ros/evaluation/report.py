"""An evaluation as a page."""

from lifelong_depth_ros.evaluation.evaluate import Evaluation
from lifelong_depth_ros.metrics import format_score
from lifelong_depth_ros.pages import METRICS, figure, page, table

MORE_METRICS = {
    "no_depth": "No depth",
    "scale": "Scale",
    "within_1_sigma": "Within 1σ",
    "within_1.96_sigma": "Within 1.96σ",
    "certain_half_rel": "REL, certain half",
    "ause": "AUSE",
}


def evaluation_report(evaluation: Evaluation) -> str:
    names = METRICS | MORE_METRICS
    row = [str(evaluation.frames), *(format_score(evaluation.scores[name]) for name in names)]
    heads = [(name, str(count)) for name, count in evaluation.environments.items()]
    return page(
        f"Depth on {evaluation.source}",
        [
            table(["Frames", *names.values()], [row]),
            "<h2>Heads used</h2>",
            table(["Environment", "Frames"], heads),
            "<h2>Frames</h2>",
            *(figure(picture, "") for picture in evaluation.panels),
        ],
    )
