"""learn and study."""

import contextlib
import itertools
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from lifelong_depth_ros.cli.managing import store_of
from lifelong_depth_ros.engines.devices import resolve_device
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.evaluation.tables import format_table
from lifelong_depth_ros.learning import team
from lifelong_depth_ros.learning.progress import overall
from lifelong_depth_ros.learning.run import learn
from lifelong_depth_ros.paper import report
from lifelong_depth_ros.paper.study import Place, Study, Variant
from lifelong_depth_ros.settings import ComputeSettings, LearnSettings
from lifelong_depth_ros.sources.staging import stage
from lifelong_depth_ros.store.files import write_atomically, write_json
from lifelong_depth_ros.store.records import check_name

REFUSED = 3
BAR = "{desc}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def run_learn(options: Namespace) -> int:
    values, store, name = vars(options), store_of(options), check_name(options.name)
    settings, compute = LearnSettings.pick(values), ComputeSettings.pick(values)
    store.backbone(settings.backbone)
    with team.assembled(team.own_device(resolve_device(compute.device))):
        leads = team.rank() == 0
        with store.learning() if leads else contextlib.nullcontext():
            samples = team.from_leader(stage(store, name, options.sources, values) if leads else [])
            with tqdm(
                total=1.0, disable=None if leads else True, leave=False, bar_format=BAR
            ) as bar:

                def show(phase: str, done: float) -> None:
                    bar.set_description(phase, refresh=False)
                    bar.update(overall(phase, done) - bar.n)

                outcome = learn(store, name, samples, settings, compute, show)
    if leads:
        print(outcome.message)
    return 0 if outcome.accepted else REFUSED


def _place(text: str) -> Place:
    name, _, sources = text.partition("=")
    paths = [Path(part).expanduser() for part in sources.split(",") if part]
    if len(paths) != 2:
        raise DepthError(f"{text!r} is not NAME=TRAIN,TEST.")
    if missing := next((path for path in paths if not path.exists()), None):
        raise DepthError(f"{missing} does not exist.")
    return Place(check_name(name), *paths)


def run_study(options: Namespace) -> None:
    places = [_place(text) for text in options.places]
    names = [place.name for place in places]
    orders = [text.split(",") for text in options.orders or ()] or [
        *map(list, itertools.permutations(names))
    ]
    for order in orders:
        if len(set(order) & set(names)) != len(order):
            raise DepthError(
                f"The order {','.join(order)} must use each of {', '.join(names)} at most once."
            )
    variants = [Variant(strategy) for strategy in options.strategies]
    variants += [
        Variant("lifelong", part)
        for part in ("uncertainty", "consistency", "replay")
        if options.ablations
    ]
    folder = Path(options.store or "study").expanduser()
    study = Study(places, folder, vars(options))
    runs = [study.run(variant, order) for order in orders for variant in variants]

    for title, group in report.by_order(runs).items():
        print(f"\n{title}\n{format_table(*report.results_table(group))}")
    changed = {k: v for k, v in asdict(study.settings).items() if v != getattr(LearnSettings(), k)}
    listing = ", ".join(f"{name} {value}" for name, value in changed.items())
    conditions = f"Settings of every stage: {listing or 'default'}."
    page, data = options.report or folder / "study.html", options.json or folder / "study.json"
    write_atomically(page, report.study_report(runs, conditions).encode())
    figures = [{key: value for key, value in run.items() if key != "panels"} for run in runs]
    write_json(data, {"settings": asdict(study.settings), "runs": figures})
    print(f"\nWrote {page} and {data}.")
