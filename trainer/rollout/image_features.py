"""With a frozen vision tower, an image is encoded once a step, and its features go to every pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from trainer.base.timing import Timings
from trainer.setup.plan import Plan
from workers.placement.launch import ModelWorkers
from workers.records import Group, ImageEncoding
from workers.rollout.engine import Request

Pictured = TypeVar("Pictured", Request, Group)


class ImageFeatures:
    def __init__(self, plan: Plan, trainers: ModelWorkers) -> None:
        self._trainers, workers = trainers, plan.workers
        self._is_frozen = workers.images is not None and workers.images.is_frozen
        # vLLM encodes by itself, and a sampler on other devices may be at work while the trainers are.
        self._serves_sampler = workers.colocated and workers.engine.name == "torch"
        self._known: dict[bytes, ImageEncoding] = {}

    def for_sampling(self, requests: list[Request], timings: Timings) -> list[Request]:
        return self._attach(requests, timings) if self._serves_sampler else requests

    def for_training(self, groups: list[Group], timings: Timings) -> list[Group]:
        """The step's last use."""
        groups = self._attach(groups, timings)
        self._known = {}
        return groups

    def _attach(self, items: Sequence[Pictured], timings: Timings) -> list[Pictured]:
        if not self._is_frozen:
            return list(items)
        new = {image.data: image for item in items for image in item.images if image.data not in self._known}
        if new:
            with timings.of("encode_images"):
                self._known.update(zip(new, self._trainers.encode_images(list(new.values())), strict=True))
        return [
            replace(item, images=[replace(image, encoded=self._known[image.data]) for image in item.images])
            for item in items
        ]
