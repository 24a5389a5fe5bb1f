"""GQA scene graphs (Hudson and Manning, 2019)."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmrahp.datasets.formats.base import ClassNames, EntryReader, xywh_to_xyxy
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError


@register_format('gqa')
@dataclass(kw_only=True)
class GQAReader(EntryReader):
    """Reads ``*_sceneGraphs.json``. Objects and relations outside the vocabulary are skipped.

    GQA has no vocabulary file. Names are counted in ``train_sceneGraphs.json`` if that is in
    the same directory, so that training and validation get the same ids.

    Attributes:
        objects: The object names, or how many of the most frequent to keep. By default all.
        predicates: The predicate names, likewise. Excluded ones don't count towards a number.
    """

    TITLE = 'GQA'
    JSON_KEY = rb'objects"\s*:\s*\{'

    objects: ClassNames | int | None = None
    predicates: ClassNames | int | None = None

    def read_vocabulary(self) -> Vocabulary:
        excluded = self.read_class_names(self.exclude) if self.exclude else []
        return Vocabulary(
            self.select_names(self.objects, lambda: self._name_counts[0]),
            self.select_names(self.predicates, lambda: self._name_counts[1], excluded),
        )

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        scene_graphs = self._scene_graphs
        del self._scene_graphs  # Frees hundreds of megabytes once the table is built.
        return (
            (f'image {image_id}', (image_id, scene_graph))
            for image_id, scene_graph in scene_graphs.items()
        )

    def parse(self, entry: tuple[str, dict]) -> Annotation:
        image_id, scene_graph = entry
        objects, predicates = self.file_vocabulary.object_ids, self.file_vocabulary.predicate_ids
        kept = {
            key: o
            for key, o in scene_graph['objects'].items()
            if normalize_name(o['name']) in objects
        }
        indices = {key: index for index, key in enumerate(kept)}
        relations = []
        for key, item in kept.items():
            for relation in item.get('relations', ()):
                target, predicate = str(relation['object']), normalize_name(relation['name'])
                if target not in scene_graph['objects']:
                    raise InputError(f'object {key} is related to {target}, which is not listed')
                if target in kept and predicate in predicates:
                    relations.append((indices[key], indices[target], predicates[predicate]))
        return Annotation.from_arrays(
            f'{image_id}.jpg',
            (scene_graph['width'], scene_graph['height']),
            [xywh_to_xyxy(item[key] for key in 'xywh') for item in kept.values()],
            [objects[normalize_name(o['name'])] for o in kept.values()],
            relations,
        )

    @cached_property
    def _scene_graphs(self) -> dict[str, dict]:
        return self.load_json(self.path)

    @cached_property
    def _name_counts(self) -> tuple[Counter[str], Counter[str]]:
        """The frequency of each object name and each predicate."""
        training_path = self.path.with_name('train_sceneGraphs.json')
        has_training_file = training_path.is_file() and training_path != self.path
        scene_graphs = self.load_json(training_path) if has_training_file else self._scene_graphs
        items = [
            item
            for scene_graph in scene_graphs.values()
            for item in scene_graph['objects'].values()
        ]
        return (
            Counter(normalize_name(item['name']) for item in items),
            Counter(normalize_name(r['name']) for item in items for r in item.get('relations', ())),
        )
