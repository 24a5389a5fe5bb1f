"""The pipeline stages of each image: decode, predict, then serialize and draw."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mmrahp.apis.batch.drawing import write_visualization
from mmrahp.apis.batch.jobs import Job
from mmrahp.apis.batch.settings import Settings
from mmrahp.apis.video.sources import has_video_suffix
from mmrahp.structures.graph import UNLABELED, SceneGraph, SceneObject, Task, get_task
from mmrahp.structures.jsonl import serialize_graph
from mmrahp.structures.photos import MIN_SIDE, DecodedImage, decode_image
from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import OutputGuard

if TYPE_CHECKING:
    from mmrahp.apis.inferencer import ImageFeatures, SceneGraphInferencer


@dataclass
class _WorkItem:
    """A job's intermediate results. Later stages skip an item that has an ``error``."""

    job: Job
    image: DecodedImage | None = None
    boxes: list[SceneObject] | None = None
    graph: SceneGraph | None = None
    error: str | None = None


class JobResult(NamedTuple):
    """A job's line (empty if it failed), its error, and why its graph has no relation."""

    line: str
    error: str | None = None
    empty_reason: str | None = None


class Stages:
    """An error specific to one image is recorded in its result; any other ends the run."""

    def __init__(
        self,
        settings: Settings,
        device: str | None,
        base_directory: Path | None,
        guard: OutputGuard,
    ) -> None:
        self._settings = settings
        self._device = device
        self._base_directory = base_directory
        self._guard = guard

    @cached_property
    def _inferencer(self) -> SceneGraphInferencer:
        """Loaded for the first readable image, so that a wrong path is reported immediately."""
        return self._settings.load_inferencer(self._device)

    def decode(self, job: Job) -> _WorkItem:
        if has_video_suffix(job.image_path):
            cause = 'is a video, which needs a run without images or boxes'
            return _WorkItem(job, error=f'{job.image_path}: {cause}')
        try:
            image = decode_image(job.image_path, MIN_SIDE)
            return _WorkItem(job, image, job.get_clipped_objects(image.size))
        except InputError as error:
            return _WorkItem(job, error=str(error))

    def predict(self, work_items: Iterator[_WorkItem]) -> Iterator[_WorkItem]:
        for first in work_items:
            if first.image is None:
                yield first
                continue
            batch = [first, *itertools.islice(work_items, self._inferencer.model.batch_size - 1)]
            images = [item.image for item in batch if item.image]
            tasks = {get_task(item.boxes) for item in batch if item.image}
            task: Task = 'predcls' if tasks == {'predcls'} else 'sgdet'
            features = iter(self._inferencer.extract_features(images, task))
            for item in batch:
                yield self._describe(item, next(features)) if item.image else item

    def _describe(self, item: _WorkItem, features: ImageFeatures) -> _WorkItem:
        inferencer, settings = self._inferencer, self._settings
        settings.validate_filter(inferencer, is_detected=item.boxes is None)
        describe = partial(
            inferencer.describe,
            features,
            objects=settings.objects,
            predicates=settings.predicates,
            top=settings.get_unfiltered_top(),
            threshold=settings.threshold,
            predicates_per_pair=settings.predicates_per_pair,
        )
        try:
            graph = describe(boxes=item.boxes)
        except InputError as error:
            if item.boxes is None:  # The settings are invalid for every image.
                raise
            # If two valid boxes fail too, the cause is the settings, and this ends the run.
            is_labeled = get_task(item.boxes) == 'predcls'
            label = inferencer.vocabulary.objects[0] if is_labeled else UNLABELED
            describe(boxes=[SceneObject(label, (0, 0, *features.size))] * 2)
            return _WorkItem(item.job, error=f'{item.job.origin}: {error}')
        if settings.relation_filter:
            # Input boxes all stay, in order: callers and --resume match them with their input.
            graph = settings.relation_filter.apply(graph, settings.top, item.boxes is not None)
        if settings.explain:
            settings.add_region_prompts(inferencer, features, graph)
        extra = item.job.input_graph.extra if item.job.input_graph else {}
        return replace(item, graph=replace(graph, image=str(item.job.image_path), extra=extra))

    def predict_job(self, job: Job) -> SceneGraph | None:
        """Run one job's model stages; None if its image or boxes are rejected."""
        return next(self.predict(iter([self.decode(job)]))).graph

    def finish(self, item: _WorkItem) -> JobResult:
        if item.image is None or item.graph is None:
            return JobResult('', item.error)
        try:
            line = serialize_graph(item.graph, self._base_directory)
        except InputError as cause:  # The file name is not valid Unicode.
            return JobResult('', str(cause))
        error = None
        if item.job.visualization_path:
            error = write_visualization(
                self._guard, item.job.visualization_path, item.image, item.graph, line.encode()
            )
        reason = item.graph.empty_reason
        return JobResult(line, error, reason and f'{item.job.image_path}: {reason}')
