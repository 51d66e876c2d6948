"""A bag's frames and labels, through the same sensor code as live topics."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path

from pointcloud2 import read_points
from rosbags.image import image_to_cvimage

from lifelong_depth_ros.arrays import Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.frames import Frame, Labelled
from lifelong_depth_ros.sensors.pairing import Pairer
from lifelong_depth_ros.sensors.rig import Decoders, Rig
from lifelong_depth_ros.settings import CameraSettings, PairingSettings, SourceSettings
from lifelong_depth_ros.sources.bags import Bag
from lifelong_depth_ros.sources.source import Source, skipping_bad
from lifelong_depth_ros.sources.topics import Topics

DECODERS = Decoders(image_to_cvimage, read_points)


class BagSource(Source):
    def __init__(
        self,
        path: Path,
        settings: SourceSettings,
        camera: CameraSettings,
        pairing: PairingSettings,
        cleanup: ExitStack,
    ) -> None:
        self.path = path
        self.bag = Bag(path, cleanup)
        self.topics = Topics(self.bag, settings)
        self._settings, self._camera, self._pairing = settings, camera, pairing

    def __len__(self) -> int:
        return self.bag.topics[self.topics.image].count

    @property
    def info_topics(self) -> list[str]:
        return [] if self._camera.calibration or self._camera.focal_px else [self.topics.info]

    def messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Message]]:
        """Topic, time of arrival and message, within the chosen time range."""
        start = self.bag.start_ns + self._settings.start_s * 1e9
        end = self.bag.start_ns + (self._settings.end_s or float("inf")) * 1e9

        def in_range() -> Iterator[tuple[str, int, bytes]]:
            for item in self.bag.raw(topics):
                if item[1] >= end:
                    return
                # Calibration and mounting may have been sent once, before the range.
                is_state = item[0] in self.info_topics or item[0].endswith("tf_static")
                if is_state or not self._settings.start_s or item[1] >= start:
                    yield item

        return skipping_bad(lambda item: (*item[:2], self.bag.decode(item[0], item[2])), in_range())

    def _rig(self, depth_topic: str = "") -> Rig:
        rig = Rig(DECODERS, self._camera, self.topics.image, depth_topic)
        for topic in self.info_topics:  # the first may come after the first image
            rig.calibration.update(self.bag.first(topic))
        return rig

    def frames(self) -> Iterator[Frame]:
        rig, found = self._rig(), False

        def images() -> Iterator[Message]:
            for topic, _, message in self.messages([self.topics.image, *self.info_topics]):
                if topic == self.topics.image:
                    yield message
                else:
                    rig.calibration.update(message)

        for frame in skipping_bad(rig.frame, images()):
            found = True
            yield frame
        if not found:
            raise DepthError(f"{self.path} has no image between start_s and end_s.")

    def labelled(self) -> Iterator[Labelled]:
        topics = self.topics
        pairer = Pairer(self._rig(topics.ranges), self._pairing)
        static = [name for name in topics.tf if name.endswith("tf_static")]
        for _, _, message in self.messages(static):
            pairer.rig.tf.add(message, static=True)
        if topics.depth_info:
            pairer.rig.depth_calibration.update(self.bag.first(topics.depth_info))
        for topic, arrival, message in self.messages(
            [topics.image, topics.ranges, *self.info_topics, *topics.tf]
        ):
            if topic == topics.image:
                pairer.add_image(message, arrival)
            elif topic == topics.ranges:
                pairer.add_ranges(message, arrival)
            elif topic in topics.tf:
                pairer.rig.tf.add(message, static=topic in static)
                continue
            else:
                pairer.rig.calibration.update(message)
            yield from pairer.pairs()
        yield from pairer.pairs(final=True)
        if not pairer.paired:
            raise DepthError(f"No image in {self.path} has ground truth. {pairer.why_no_pairs()}")
