"""Whether a trained model may replace what is in use."""

from lifelong_depth_ros.metrics import Scores

# How much δ1 an environment may lose on its earlier held-out samples.
TOLERANCE = 0.05
USELESS_DELTA1 = 0.25


def delta1(scores: Scores) -> float:
    return scores["delta1"] or 0.0


def merit(scores: Scores) -> float:
    """Ranks heads. REL breaks the ties of δ1, which saturates in small places."""
    return delta1(scores) - (1.0 if scores["rel"] is None else scores["rel"])


def no_worse(candidate: Scores, incumbent: Scores) -> bool:
    return delta1(candidate) >= delta1(incumbent) and merit(candidate) >= merit(incumbent)


def forgetting_fault(name: str, now: Scores, before: Scores) -> str:
    if delta1(now) >= delta1(before) - TOLERANCE:
        return ""
    return (
        f"{name!r} would fall from δ1 {delta1(before):.3f} to {delta1(now):.3f} on what it knew; "
        f"{TOLERANCE} is tolerated. Use the freeze strategy, or another name for a different place."
    )


def useless_fault(scores: Scores) -> str:
    if delta1(scores) >= USELESS_DELTA1:
        return ""
    return (
        f"The model reaches only δ1 {delta1(scores):.3f} on held-out samples. Record more, allow "
        "more time, or check the labels with `lifelong-depth doctor`."
    )
