"""list, rollback and forget."""

from argparse import Namespace

from lifelong_depth_ros.evaluation.tables import format_table
from lifelong_depth_ros.metrics import caveat, format_score
from lifelong_depth_ros.settings import StoreSettings
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.sample_store import SampleStore
from lifelong_depth_ros.store.samples import SUFFIX

UNUSED = {
    "recorded": "are recorded and not yet learned",
    "work": "belong to a run that did not finish",
    "refused": "were refused or rolled back, and stay until their space is needed",
}


def store_of(options: Namespace) -> Store:
    return Store(StoreSettings(options.store).path)


def run_list(options: Namespace) -> None:
    store = store_of(options)
    rows = [
        [
            name,
            str(record.version),
            record.origin,
            record.backbone,
            str(record.samples),
            format_score(record.scores.get("delta1")) + " (one line)" * bool(caveat(record.scores)),
            record.created,
        ]
        for name, record in store.environments().items()
    ]
    print(store.path)
    print(
        format_table(
            ["environment", "version", "origin", "encoder", "samples", "held-out δ1", "created"],
            rows,
        )
    )
    for folder in sorted(store.path.glob("samples/*/*")):
        if folder.name in UNUSED and (count := len(list(folder.rglob(f"*{SUFFIX}")))):
            print(f"{folder.parent.name}: {count} samples {UNUSED[folder.name]}")


def run_rollback(options: Namespace) -> None:
    earlier = SampleStore(store_of(options)).rollback(options.name)
    print(f"{options.name!r} is back at version {earlier.version}.")


def run_forget(options: Namespace) -> None:
    SampleStore(store_of(options)).forget(options.name)
    print(f"{options.name!r} and its images are deleted.")
