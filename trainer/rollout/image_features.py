"""With a frozen vision tower, an image is encoded once a step, and its features go to every pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from trainer.base.timing import Timings
from trainer.rollout.groups import GroupRequest
from trainer.rollout.scoring import ScoredGroup
from workers.interfaces import ModelWorkers
from workers.records import Group, ImageEncoding
from workers.settings import WorkerSettings

Pictured = TypeVar("Pictured", GroupRequest, Group)


class ImageFeatures:
    def __init__(self, settings: WorkerSettings, workers: ModelWorkers) -> None:
        self._workers, images = workers, settings.actor.images
        self._is_frozen = images is not None and images.is_frozen
        # vLLM encodes by itself, and an engine on other devices may be at work during the updates.
        self._serves_engine = settings.colocated and settings.engine.name == "torch"
        self._known: dict[bytes, ImageEncoding] = {}

    def for_sampling(self, requests: list[GroupRequest], timings: Timings) -> list[GroupRequest]:
        return self._attach(requests, timings) if self._serves_engine else requests

    def for_training(self, scored: list[ScoredGroup], timings: Timings) -> list[ScoredGroup]:
        """Add their images to the groups. This is the step's last use of the features."""
        groups = self._attach([replace(item.group, images=item.prompt.images()) for item in scored], timings)
        self._known = {}
        return [replace(item, group=group) for item, group in zip(scored, groups, strict=True)]

    def _attach(self, items: Sequence[Pictured], timings: Timings) -> list[Pictured]:
        if not self._is_frozen:
            return list(items)
        new = {image.data: image for item in items for image in item.images if image.data not in self._known}
        if new:
            with timings.of("encode_images"):
                self._known.update(zip(new, self._workers.encode_images(list(new.values())), strict=True))
        return [
            replace(item, images=[replace(image, encoded=self._known[image.data]) for image in item.images])
            for item in items
        ]
