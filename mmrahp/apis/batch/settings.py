"""The options that determine a run's graphs, and their comparison with an earlier run's."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrahp.apis.filtering import RelationFilter
from mmrahp.apis.model_names import FAST_MODEL, compute_detector_identity, get_checkpoint_path
from mmrahp.utils.errors import InputError
from mmrahp.utils.output_records import compute_checksum

if TYPE_CHECKING:
    from mmrahp.apis.inferencer import ImageFeatures, SceneGraphInferencer
    from mmrahp.structures.graph import SceneGraph

METADATA_VERSION = 2
# With `top`, a filter chooses among this many triplets: every pair of 45 objects.
FILTER_CANDIDATE_COUNT = 2000


@dataclass(frozen=True)
class Settings:
    """Prediction options; None selects the model's default. See `SceneGraphInferencer`."""

    model: str | None = None
    bank: str | None = None
    objects: list[str] | None = None
    predicates: list[str] | None = None
    top: int | None = None
    threshold: float | None = None
    explain: bool = False
    predicates_per_pair: int = 1
    detector: str | None = None
    filter_subject: list[str] | None = None
    filter_predicate: list[str] | None = None
    filter_object: list[str] | None = None

    @cached_property
    def relation_filter(self) -> RelationFilter:
        return RelationFilter(self.filter_subject, self.filter_predicate, self.filter_object)

    def get_unfiltered_top(self) -> int | None:
        """The ``top`` to request from the model, since the filter applies before ``top``."""
        if self.top and self.relation_filter:
            return max(self.top, FILTER_CANDIDATE_COUNT)
        return self.top

    def load_inferencer(self, device: str | None) -> SceneGraphInferencer:
        from mmrahp.apis.inferencer import SceneGraphInferencer

        return SceneGraphInferencer(
            self.model, device, self.bank, repeatable=True, detector=self.detector
        )

    def validate_filter(self, inferencer: SceneGraphInferencer, is_detected: bool = True) -> None:
        """Raise if the filter cannot match. Only detected objects are limited to a vocabulary."""
        defaults = inferencer.vocabulary
        objects = self.objects or defaults.objects if is_detected else None
        self.relation_filter.validate_names(objects, self.predicates or defaults.predicates)

    def add_region_prompts(
        self, inferencer: SceneGraphInferencer, features: ImageFeatures, graph: SceneGraph
    ) -> None:
        for index, relation in enumerate(graph.relations):
            prompts = inferencer.explain(features, graph, index, predicates=self.predicates)
            relation.extra['region_prompts'] = [
                {'description': text, 'score': round(score, 4)} for text, score in prompts
            ]

    def compute_metadata(self) -> dict[str, Any]:
        """The settings as JSON values, with the checkpoint and bank identified by content."""
        model = _compute_file_identity(get_checkpoint_path(self.model))
        return asdict(self) | {
            'version': METADATA_VERSION,
            'model': f'{model} {FAST_MODEL}' if self.model == FAST_MODEL else model,
            'bank': self.bank and _compute_file_identity(Path(self.bank)),
            'detector': self.detector and compute_detector_identity(self.detector),
        }

    def check_compatible(
        self, metadata: dict[str, Any], current: dict[str, Any], output_path: Path
    ) -> None:
        """Raise if ``metadata``, stored by the run that began the output, is not ``current``."""
        # Version 1 holds the paths of the checkpoint and bank, and has no `predicates_per_pair`.
        if metadata.get('version') == 1:
            current = asdict(self)
        for key, default in asdict(Settings()).items():
            if metadata.get(key, default) != current[key]:
                by_content = ' (compared by content)' * (key in ('model', 'bank'))
                raise InputError(
                    f'{output_path}: it was begun with another --{key.replace("_", "-")}'
                    f'{by_content}; use the same settings, or choose another --out'
                )


def _compute_file_identity(path: Path) -> str:
    """The checksum. A missing file is reported when the model loads."""
    return compute_checksum(path) if path.is_file() else str(path)
