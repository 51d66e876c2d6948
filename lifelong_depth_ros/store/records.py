"""What the store's manifest says about each environment."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from typing import Any

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.model.backbones import backbone_named

STARTER = "indoor"
PRETRAINED = "pretrained"
# For the version that added each visit, how far each score is below the best that it had.
Losses = dict[str, dict[str, float]]
RESERVED_NAMES = ("auto", "none")


def check_name(name: str) -> str:
    """The name in its one spelling (NFC). It names a folder, so nothing that a path could use."""
    name = unicodedata.normalize("NFC", name)
    # Marks and these joiners are part of ordinary words in many scripts.
    joiners = "\u200c\u200d\u00b7\u0f0b\u30fb"
    bare = "".join(c for c in name if unicodedata.category(c)[0] != "M" and c not in joiners)
    plain = re.match(r"\w", name) and re.fullmatch(r"[\w-]{1,60}", bare)
    if not plain or len(name.encode()) > 255 or name in RESERVED_NAMES:
        raise DepthError(
            f"{name[:80]!r} cannot name an environment. Use up to 60 letters, digits, '_' and "
            "'-' (255 bytes), and neither 'auto' nor 'none'."
        )
    return name


@dataclass(frozen=True)
class Record:
    """One version of one environment."""

    head: str  # digest of the file with its head, routing embeddings and calibration
    encoder: str  # PRETRAINED, or the digest of a trained encoder's file
    pixels: int  # area of the network's input
    origin: str  # starter, import, or the strategy that learned it
    version: int = 0  # the store's version when this became active
    created: str = ""
    samples: int = 0
    protection: float = 10.0
    scores: dict[str, float | None] = field(default_factory=dict)  # on held-out samples
    camera: tuple[float, ...] = ()  # fx, fy, cx, cy as shares of the image's width and height
    backbone: str = ""  # format 1 left that to the manifest
    losses: Losses = field(default_factory=dict)

    @classmethod
    def parse(cls, content: dict[str, Any], backbone: str) -> "Record":
        """Raises TypeError or ValueError unless every field is of its kind."""
        record = cls(**content)
        digests = [record.head] + [record.encoder] * (record.encoder != PRETRAINED)
        if not all(re.fullmatch(r"[0-9a-f]{32}", digest) for digest in digests):
            raise ValueError("a digest is malformed")
        if not 256 <= record.pixels <= 4_000_000:
            raise ValueError("pixels is out of range")
        scores = dict(record.scores).items()
        return replace(
            record,
            origin=str(record.origin),
            backbone=backbone_named(record.backbone or backbone).name,
            created=str(record.created),
            version=int(record.version),
            samples=int(record.samples),
            protection=float(record.protection),
            scores={name: None if value is None else float(value) for name, value in scores},
            camera=tuple(map(float, record.camera)),
            losses={
                visit: {name: float(value) for name, value in dict(lost).items()}
                for visit, lost in dict(record.losses).items()
            },
        )

    @property
    def has_samples(self) -> bool:
        """Without them a head cannot be replayed or checked, so it stays on its encoder."""
        return self.origin not in ("starter", "import")


@dataclass
class Manifest:
    version: int = 0
    backbone: str = ""  # empty until the first learn or import
    history: dict[str, list[Record]] = field(default_factory=dict)  # oldest first
    starter_forgotten: bool = False
