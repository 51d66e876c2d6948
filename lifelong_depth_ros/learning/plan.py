"""Deciding what a run starts from, and which environments it touches."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.learning import holdout
from lifelong_depth_ros.learning.holdout import MIN_SAMPLES
from lifelong_depth_ros.learning.progress import evenly
from lifelong_depth_ros.learning.trials import Bench, Trial
from lifelong_depth_ros.model.backbones import Backbone
from lifelong_depth_ros.model.rays import REFERENCE_FOCAL_PX
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.frames import Sample, SampleSource
from lifelong_depth_ros.settings import AUTO, ComputeSettings, LearnSettings
from lifelong_depth_ros.store.environments import Environment, encoder_source
from lifelong_depth_ros.store.models import Store, unknown_environment
from lifelong_depth_ros.store.records import PRETRAINED, Record
from lifelong_depth_ros.store.samples import SampleFolders, readable_samples

PROBES = 24
MIN_SHAPE_DELTA1, MAX_START_SCALE = 0.55, 2.0
OUTDOOR_FROM_M = 15.0
INDOOR_PROTECTION, OUTDOOR_PROTECTION = 10.0, 100.0
ONE_LINE_SHARE = 0.15  # of the image's height
MAX_LEVEL_SPREAD = 0.06  # of log depth at the lowest labels


def _sees_level_ground(samples: Sequence[Sample]) -> bool:
    """Whether the lowest labels keep their distance, as the ground does before a wheeled robot."""
    distances = []
    for sample in samples:
        rows = np.flatnonzero(sample.depth.any(1))
        lowest = sample.depth[rows[-1] - np.ptp(rows) // 5 :]
        distances.append(math.log(np.median(lowest[lowest > 0])))
    return bool(np.median(np.abs(np.array(distances) - np.median(distances))) < MAX_LEVEL_SPREAD)


@dataclass(frozen=True)
class Profile:
    """What some of an environment's samples say about all of them."""

    camera: Camera
    median_m: float
    outdoors: bool
    top_ray: float  # y/z of the highest labels, or -inf if they reach the image's top
    one_line: bool  # the labels are a LaserScan's, or cover as little of the image's height
    level: bool  # the camera keeps its height and angle above the ground

    @classmethod
    def of(cls, sources: Sequence[SampleSource]) -> "Profile":
        probes = (source.sample() for source in evenly(sources, PROBES))
        samples = [sample for sample in probes if sample.depth.any()]
        if not samples:
            raise DepthError("The samples have no depth labels. Check the depth files or topic.")
        camera = Counter(sample.camera for sample in samples).most_common(1)[0][0]
        depths = np.concatenate([sample.depth[sample.depth > 0][::7] for sample in samples])
        rows = [(np.flatnonzero(sample.depth.any(1)), sample.camera) for sample in samples]
        reaches_top = min(found[0] / own.height for found, own in rows) < 0.1
        one_line = np.median([np.ptp(found) / own.height for found, own in rows]) < ONE_LINE_SHARE
        return cls(
            camera,
            float(np.median(depths)),
            bool(np.quantile(depths, 0.95) > OUTDOOR_FROM_M),
            -math.inf if reaches_top else min((found[0] - own.cy) / own.fy for found, own in rows),
            bool(one_line),
            not one_line and _sees_level_ground(samples),
        )

    def log_focal(self, size: tuple[int, int]) -> float:
        camera = self.camera.resized(*size)
        return math.log(math.sqrt(camera.fx * camera.fy) / REFERENCE_FOCAL_PX)


@dataclass
class Known:
    """An environment as it was before the run."""

    name: str
    record: Record
    environment: Environment
    replay: list[SampleSource]
    held_out: list[SampleSource]

    @classmethod
    def read(cls, store: Store, name: str, record: Record) -> "Known":
        folders = SampleFolders(store, name)
        kept = (folders.replay, folders.held_out)
        replay, held_out = (
            readable_samples(folder) if record.has_samples else [] for folder in kept
        )
        return cls(name, record, Environment.read(store, record), [*replay], [*held_out])


@dataclass
class Plan:
    store: Store
    name: str
    settings: LearnSettings
    compute: ComputeSettings
    backbone: Backbone
    records: dict[str, Record]
    train: list[SampleSource]
    held_out: list[SampleSource]
    profile: Profile
    current: Known | None = None  # this environment, if it is known
    nearest: Known | None = None  # the known environment most like the samples
    nearest_trials: list[Trial] = field(default_factory=list)
    # Labels over the nearest head's depth, if it knows such scenes and gets their shapes right.
    nearest_scale: float | None = None
    start: Known | None = None  # whose head training begins with, and stays consistent with
    encoder: str = PRETRAINED
    others: list[Known] = field(default_factory=list)  # environments that move with the encoder
    pixels: int = 0
    _benches: dict[str, Bench] = field(default_factory=dict)

    def bench(self, encoder: str) -> Bench:
        if encoder not in self._benches:
            source = encoder_source(self.store, self.backbone.name, encoder, self.compute.weights)
            self._benches[encoder] = Bench(source, self.compute)
        return self._benches[encoder]

    @property
    def size(self) -> tuple[int, int]:
        return self.backbone.input_size(self.profile.camera.size, self.pixels)

    @property
    def has_light_head(self) -> bool:
        return bool(self.backbone.taps)

    @property
    def first_weights(self) -> Known | None:
        """Even a head for other scenes knows shapes, which makes it a better start than noise."""
        if self.start or not (self.nearest and _may_borrow(self)):
            return self.start
        return self.nearest if self.nearest.record.encoder == self.encoder else None

    @property
    def trains_encoder(self) -> bool:
        """The paper's fusion layers start random, so its first environment must train them."""
        untrained = not self.has_light_head and self.encoder == PRETRAINED
        return self.settings.strategy != "freeze" or untrained

    @property
    def protection(self) -> float:
        by_range = OUTDOOR_PROTECTION if self.profile.outdoors else INDOOR_PROTECTION
        return self.settings.protection or by_range


def make_plan(
    store: Store,
    name: str,
    samples: Sequence[SampleSource],
    settings: LearnSettings,
    compute: ComputeSettings,
) -> Plan:
    if len(samples) < MIN_SAMPLES:
        raise DepthError(
            f"{name!r} has {len(samples)} different views; learning needs at least {MIN_SAMPLES}. "
            "Record while the robot moves."
        )
    manifest = store.manifest()
    backbone = store.backbone(settings.backbone, manifest)
    manifest.backbone = backbone.name
    records = store.environments(manifest)
    plan = Plan(
        store,
        name,
        settings,
        compute,
        backbone,
        records,
        *holdout.split(samples),
        Profile.of(samples),
    )
    if name in records:
        plan.current = Known.read(store, name, records[name])
    _find_nearest(plan)
    _choose_start(plan)
    if plan.profile.one_line and plan.start and plan.start.replay:
        # One line cannot show the mounting, but the starting head's samples may.
        plan.profile = replace(plan.profile, level=Profile.of(plan.start.replay).level)
    _choose_encoder(plan)
    plan.pixels = _input_pixels(plan)
    return plan


def _find_nearest(plan: Plan) -> None:
    @cache
    def trials(name: str) -> list[Trial]:
        record = plan.records[name]
        heads, probes = [Environment.read(plan.store, record)], evenly(plan.train, PROBES)
        return plan.bench(record.encoder).trials(heads, probes, record.pixels)[0]

    first_of_group: dict[tuple[str, int], str] = {}  # one head's trials give the keys for all
    distances = {}
    for name, record in plan.records.items():
        probed = trials(first_of_group.setdefault((record.encoder, record.pixels), name))
        bench, environment = plan.bench(record.encoder), Environment.read(plan.store, record)
        distances[name] = float(np.median([bench.distance(environment, t.key) for t in probed]))
    if not distances:
        return
    name = min(distances, key=distances.__getitem__)
    plan.nearest = Known.read(plan.store, name, plan.records[name])
    plan.nearest_trials = trials(name)
    errors = [np.log(t.truth) - t.at_labels(t.maps.log_depth) for t in plan.nearest_trials]
    shape = np.mean([np.mean(np.abs(e - np.median(e)) < math.log(1.25)) for e in errors])
    if distances[name] < 1 and shape > MIN_SHAPE_DELTA1:
        plan.nearest_scale = math.exp(np.median([np.median(error) for error in errors]))


def _may_borrow(plan: Plan) -> bool:
    settings = plan.settings
    stands_alone = settings.strategy in ("single", "joint") or settings.preset == "paper"
    return settings.start_from == AUTO and plan.has_light_head and not stands_alone


def _choose_start(plan: Plan) -> None:
    wanted = plan.settings.start_from
    if wanted not in (AUTO, "none", *plan.records):
        raise unknown_environment(wanted, plan.records)
    if wanted == "none" or plan.settings.strategy in ("single", "joint"):
        return
    suits = 1 / MAX_START_SCALE < (plan.nearest_scale or 0) < MAX_START_SCALE
    if wanted != AUTO:
        plan.start = Known.read(plan.store, wanted, plan.records[wanted])
    elif plan.current is not None:
        plan.start = plan.current
    elif suits and _may_borrow(plan):
        plan.start = plan.nearest


def _choose_encoder(plan: Plan) -> None:
    strategy = plan.settings.strategy
    newest = max(plan.records.values(), key=lambda record: record.version, default=None)
    if plan.start and (strategy == "freeze" or plan.start is plan.current):
        plan.encoder = plan.start.record.encoder
    elif newest and strategy not in ("single", "joint"):
        plan.encoder = newest.encoder
    if strategy in ("freeze", "single"):
        return
    for name, record in plan.records.items():
        if name != plan.name and (strategy == "joint" or record.encoder == plan.encoder):
            known = Known.read(plan.store, name, record)
            if known.replay and known.held_out:
                plan.others.append(known)


def _input_pixels(plan: Plan) -> int:
    if plan.settings.quality != AUTO:
        return plan.backbone.pixels_for(plan.settings.quality)
    if plan.current is not None:
        return plan.current.record.pixels
    if plan.settings.preset == "paper" and plan.profile.outdoors and not plan.has_light_head:
        return plan.profile.camera.width * plan.profile.camera.height  # KITTI is not shrunk
    return plan.backbone.pixels_for("default")
