"""One learning run: plan, audit the labels, train, examine, and activate or refuse."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from lifelong_depth_ros.engines.devices import resolve_device
from lifelong_depth_ros.engines.ranges import measure_ranges
from lifelong_depth_ros.learning import audit, retention, team
from lifelong_depth_ros.learning.examination import Trained, Verdict, examine
from lifelong_depth_ros.learning.head_only import HeadOnly
from lifelong_depth_ros.learning.plan import Plan, make_plan
from lifelong_depth_ros.learning.progress import Outcome, Report, evenly, ignore
from lifelong_depth_ros.learning.trainer import train
from lifelong_depth_ros.learning.trials import Bench
from lifelong_depth_ros.metrics import format_score
from lifelong_depth_ros.model.base import Head
from lifelong_depth_ros.model.networks import WEIGHTS_PREFIX, load_head, weights_of
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.paper import strategies
from lifelong_depth_ros.paper.resnet import PaperHead
from lifelong_depth_ros.sensors.frames import SampleSource
from lifelong_depth_ros.sensors.rectify import resize
from lifelong_depth_ros.settings import BASELINES, ComputeSettings, LearnSettings
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.files import write_atomically
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.records import Record
from lifelong_depth_ros.store.samples import SampleFolders

DEFAULT_BUDGET_S = 600.0


def learn(
    store: Store,
    name: str,
    samples: Sequence[SampleSource],
    settings: LearnSettings,
    compute: ComputeSettings,
    report: Report = ignore,
    enforce: bool = True,
) -> Outcome:
    """The caller holds `store.learning()`. In a team, only the leader's outcome counts."""
    budget_s = settings.budget_s or (math.inf if settings.preset == "paper" else DEFAULT_BUDGET_S)
    # The rest of the budget is left for examining the result.
    deadline = time.monotonic() + max(0.8 * budget_s, budget_s - 90)
    enforce = enforce and settings.strategy not in BASELINES
    compute = replace(compute, device=team.own_device(resolve_device(compute.device)))
    _cap_gpu_memory(compute.device, settings.gpu_memory_mb)

    report("checking", 0.0)
    plan = make_plan(store, name, samples, settings, compute)
    label_fault = team.from_leader(audit.label_fault(plan) if settings.check_labels else "")
    if label_fault and enforce:
        return _refuse(plan, label_fault, set_aside=team.rank() == 0)
    trained = _train(plan, deadline, report)
    if team.rank() != 0:
        return Outcome(True, "")
    report("calibrating", 0.0)
    verdict = examine(plan, trained, enforce)
    verdict.fault = label_fault or verdict.fault
    if verdict.fault and enforce:
        return _refuse(plan, verdict.fault, set_aside=not plan.trains_encoder)
    outcome = _activate(plan, trained, verdict)
    report("calibrating", 1.0)
    return outcome


def _cap_gpu_memory(device: str, megabytes: int) -> None:
    if device != "cpu":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (megabytes << 20) / total), device)


def _starting_head(plan: Plan) -> Head:
    torch.manual_seed(plan.settings.seed)
    known, profile = plan.first_weights, plan.profile
    head = load_head(plan.backbone, known.environment.head if known else None)
    if plan.start is None or isinstance(head, PaperHead):
        head.start_at(profile.median_m, profile.log_focal(plan.size), profile.top_ray)
    if plan.start is None and isinstance(head, PaperHead) and plan.settings.preset != "paper":
        head.start_near_median()
    return head


def _train(plan: Plan, deadline: float, report: Report) -> Trained:
    device, work = plan.compute.device, SampleFolders(plan.store, plan.name).work
    # A checkpoint serves only the same request on the same samples and the same store.
    request = (plan.settings, plan.records, plan.profile, len(plan.train), plan.train[0].identity)
    checkpoint = work / f"{tensors.digest(repr(request).encode())}.checkpoint"
    for stale in work.glob("*.*") if team.rank() == 0 else ():
        if stale.stem != checkpoint.stem:
            stale.unlink()
    head, keys = _starting_head(plan), None
    if plan.has_light_head:
        # An untrained head would wreck a pretrained encoder, so the head always goes first.
        share = 0.4 if plan.trains_encoder else 1.0
        until = time.monotonic() + share * (deadline - time.monotonic())
        if not (plan.trains_encoder and checkpoint.exists()):
            head_only = HeadOnly(plan, head, until, report)
            train(
                head_only, until, checkpoint.with_suffix(".head"), ignore if share < 1 else report
            )
            keys = head_only.keys
            del head_only
        if not plan.trains_encoder:
            return Trained(plan.bench(plan.encoder), plan.encoder, weights_of(head), keys=keys)

    first_stage = plan.settings.strategy == "freeze" and plan.trains_encoder
    strategy = strategies.BY_NAME["single" if first_stage else plan.settings.strategy](
        plan, head, device
    )
    train(strategy, deadline, checkpoint, report)
    if not plan.trains_encoder or team.rank() != 0:
        return Trained(plan.bench(plan.encoder), plan.encoder, weights_of(head))

    encoder = strategy.encoder.eval()
    replayed = [sample for other in plan.others for sample in evenly(other.replay, 8)]
    images = (resize(item.sample().image, plan.size) for item in evenly(plan.train, 16) + replayed)
    content = tensors.prefixed(weights_of(encoder), WEIGHTS_PREFIX) | measure_ranges(
        encoder, images
    )
    data = tensors.encode(content)
    path = work / plan.store.file(tensors.digest(data)).name
    write_atomically(path, data)
    bench = Bench(EncoderSource(plan.backbone.name, "", str(path)), plan.compute)
    return Trained(
        bench, path.stem, weights_of(head), [weights_of(old) for old in strategy.old_heads]
    )


def _refuse(plan: Plan, fault: str, set_aside: bool) -> Outcome:
    SampleFolders(plan.store, plan.name).clear_work()
    folder = retention.set_aside(plan) if set_aside else None
    note = f" The recording is set aside in {folder}." if folder else ""
    return Outcome(False, f"Refused {plan.name!r}; the store is unchanged. {fault}{note}")


def _activate(plan: Plan, trained: Trained, verdict: Verdict) -> Outcome:
    camera = plan.profile.camera
    own = Record(
        head="",
        encoder="",
        pixels=0,
        origin=plan.settings.strategy,
        samples=len(plan.train) + len(plan.held_out),
        protection=plan.protection,
        camera=camera.shares,
    )
    records, files = {}, []
    for name, candidate in verdict.candidates.items():
        files.append(candidate.environment.encode())
        records[name] = replace(
            own if name == plan.name else plan.records[name],
            head=tensors.digest(files[-1]),
            encoder=candidate.encoder,
            pixels=candidate.pixels,
            scores=candidate.scores,
        )
    if trained.encoder != plan.encoder and records[plan.name].encoder == trained.encoder:
        with open(trained.bench.source.trained_file, "rb") as file:
            files.append(file.read())
    version = plan.store.commit(plan.backbone.name, records, files, based_on=plan.records)
    scores = records[plan.name].scores
    message = (
        f"Learned {plan.name!r} from {own.samples} samples as version {version}: δ1 "
        f"{format_score(scores['delta1'])}, REL {format_score(scores['rel'])} on held-out samples."
    )
    notes = [
        verdict.remark,
        verdict.fault and f"Active although it fails the check: {verdict.fault}",
    ]
    try:
        retention.keep_for_replay(plan, trained.keys, version)
        SampleFolders(plan.store, plan.name).clear_work()
    except OSError as error:
        notes.append(f"Its samples could not be kept for replay ({error.strerror}).")
    return Outcome(
        True, " ".join(filter(None, [message, *notes])), not verdict.fault, version, scores
    )
