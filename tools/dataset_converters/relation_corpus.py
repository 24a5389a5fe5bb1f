"""Write siglip_corpus's training data from the public files; see docs/model-card.md."""

import argparse
import csv
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mmengine.config import Config

from mmrahp.datasets.formats.base import Reader
from mmrahp.datasets.formats.coco_images import COCO_CLASSES, parse_image_id, read_coco_boxes
from mmrahp.datasets.formats.vcoco import VCOCOReader
from mmrahp.datasets.formats.vrd import VRDReader
from mmrahp.datasets.formats.vsr import VSRReader
from mmrahp.datasets.validation import ValidationReport
from mmrahp.evaluation.matching import iou
from mmrahp.prompts.bank import canonicalize_predicate, get_natural_phrase
from mmrahp.structures.graph import Relation, SceneGraph, SceneObject
from mmrahp.structures.jsonl import write_graphs
from mmrahp.structures.names import read_names
from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.files import get_data_dir, read_json, read_text
from mmrahp.utils.resources import configs_dir

NAMES_DIRECTORY = configs_dir() / '_base_' / 'names'
# The unrelated COCO boxes nearest to its people are added to a V-COCO image, as a detector would
# add them. Without them, a model learns that a person acts on whatever is near.
DISTRACTOR_COUNT = 5
# A noun identifies the largest box of its class if that has this many times the next one's area.
DOMINANT_AREA_RATIO = 2.5
# YOLO's labels do not give an image's size, and the model reads only normalized boxes.
GROUNDED_IMAGE_SIZE = 256


class TextTriplet(NamedTuple):
    source: str
    coco_id: int | None
    subject: str
    predicate: str
    object: str


class CorpusReader:
    """Reads each source under ``root``, without the images that any evaluation uses."""

    def __init__(self, root: Path) -> None:
        self.root = root
        excluded = read_json(NAMES_DIRECTORY / 'excluded_images.json')
        self.images = read_json(root / 'vg' / 'image_data.json')
        self.excluded_coco = set(excluded['coco'])
        self.excluded_vg = set(excluded['visual_genome'])
        self.excluded_vg |= {
            i['image_id'] for i in self.images if i['coco_id'] in self.excluded_coco
        }

    def read_vrd(self) -> Iterator[SceneGraph]:
        """The training labels, on COCO's copy of each image that has one, and the fit images."""
        excluded = {str(i['flickr_id']) for i in self.images if i['image_id'] in self.excluded_vg}
        coco_ids = {str(i['flickr_id']): i['coco_id'] for i in self.images if i['coco_id']}
        directory = self.root / 'vrd'
        for graph in _read_graphs(VRDReader(path=directory / 'annotations_train.json')):
            flickr_id = Path(str(graph.image)).name.partition('_')[0]
            if flickr_id not in excluded:
                copy = self.root / 'coco' / 'train2017' / f'{coco_ids.get(flickr_id, 0):012d}.jpg'
                yield graph if Path(str(graph.image)).is_file() else replace(graph, image=str(copy))
        path = directory / 'annotations_test.json'
        path = path if path.is_file() else directory / 'annotations_fit.json'
        held_out = set(read_json(NAMES_DIRECTORY / 'vcoco_held_out_images.json'))
        for graph in _read_graphs(
            VRDReader(path=path, only=NAMES_DIRECTORY / 'vrd_fit_photos.txt')
        ):
            if coco_ids.get(Path(str(graph.image)).name.partition('_')[0]) not in held_out:
                yield graph

    def read_vcoco(self) -> Iterator[SceneGraph]:
        reader = VCOCOReader(path=self.root / 'vcoco' / 'instances_vcoco_trainval_size.json')
        graphs = {parse_image_id(str(graph.image)): graph for graph in _read_graphs(reader)}
        boxes_by_id = read_coco_boxes(self.root / 'coco', graphs.keys() - self.excluded_coco)
        for image_id, instances in sorted(boxes_by_id.items()):
            graph = graphs[image_id]
            boxes = instances.boxes * (
                1 if all(instances.size) else (graph.width, graph.height) * 2
            )
            annotated = np.array([item.box for item in graph.objects])
            people = annotated[[r.subject for r in graph.relations]]
            gaps = np.maximum(
                boxes[:, None, :2] - people[:, 2:], people[:, :2] - boxes[:, None, 2:]
            )
            is_other = iou(boxes[:, None], annotated).max(axis=1) < 0.5
            nearest = [i for i in gaps.max(axis=2).min(axis=1).argsort(stable=True) if is_other[i]]
            distractors = [
                SceneObject(COCO_CLASSES[instances.labels[i]], tuple(boxes[i].round(1).tolist()))
                for i in nearest[:DISTRACTOR_COUNT]
            ]
            yield _add_negative_pairs(graph, distractors, reader.vocabulary.predicates)

    def read_vsr(self) -> Iterator[SceneGraph]:
        for split in ('train', 'dev', 'test'):
            for graph in _read_graphs(VSRReader(path=self.root / 'vsr' / f'{split}.jsonl')):
                if parse_image_id(str(graph.image)) not in self.excluded_coco:
                    yield graph

    def read_text_triplets(self) -> Iterator[TextTriplet]:
        directory = self.root / 'text_triplets'
        coco_ids = {i['image_id']: i['coco_id'] for i in self.images}
        captions = read_json(directory / 'vg_capgraphs_anno.json')['vg_coco_id_to_capgraphs']
        for image_id, graphs in captions.items():
            for graph in graphs if int(image_id) not in self.excluded_coco else ():
                for s, o, predicate in graph['relations']:
                    parts = graph['entities'][s], predicate, graph['entities'][o]
                    yield TextTriplet('captions', int(image_id), *parts)
        # These are parsed from captions too.
        for image_id, texts in read_json(directory / 'informative_sg.json').items():
            for words in map(str.split, texts if int(image_id) not in self.excluded_vg else ()):
                if len(words) > 2:
                    parts = words[0], ' '.join(words[1:-1]), words[-1]
                    yield TextTriplet('captions', coco_ids.get(int(image_id)), *parts)
        for row in csv.DictReader(read_text(directory / 'factual_sg.csv').splitlines()):
            if (image_id := int(row['image_id'])) not in self.excluded_vg:
                for words in re.findall(r'\(([^,()]+),([^,()]+),([^,()]+)\)', row['scene_graph']):
                    yield TextTriplet('factual', coco_ids.get(image_id), *map(str.strip, words))

    def ground_triplets(
        self, triplets: Sequence[TextTriplet], synonyms: Mapping[str, Sequence[str]]
    ) -> Iterator[SceneGraph]:
        """The triplets whose two nouns each identify one of their image's COCO boxes."""
        class_ids = defaultdict(list)
        for class_id, name in enumerate(COCO_CLASSES):
            for noun in {name, *synonyms.get(name, ())}:
                class_ids[noun].append(class_id)
        by_image = defaultdict(list)
        for triplet in triplets:
            if triplet.coco_id and {triplet.subject, triplet.object} <= class_ids.keys():
                by_image[triplet.coco_id].append(triplet)
        for image_id, instances in sorted(read_coco_boxes(self.root / 'coco', by_image).items()):
            size = instances.size if all(instances.size) else (1, 1)
            boxes = instances.boxes / (size * 2) * GROUNDED_IMAGE_SIZE
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
            objects: dict[int | None, SceneObject] = {}
            relations = []
            for _, _, subject, predicate, target in by_image[image_id]:
                indices = [
                    _find_dominant_box(areas * np.isin(instances.labels, class_ids[noun]))
                    for noun in (subject, target)
                ]
                if None not in indices and indices[0] != indices[1]:
                    for index, noun in zip(indices, (subject, target)):
                        box = tuple(boxes[index].round(1).tolist())
                        objects.setdefault(index, SceneObject(noun, box))
                    s, o = map(list(objects).index, indices)
                    relations.append(Relation(s, predicate, o))
            if relations:
                path = self.root / 'coco' / 'train2017' / f'{image_id:012d}.jpg'
                side = GROUNDED_IMAGE_SIZE
                yield SceneGraph(str(path), side, side, list(objects.values()), relations)


def _find_dominant_box(areas: np.ndarray) -> int | None:
    """The index of the box that a caption presumably means, or None if that is ambiguous."""
    second, first = np.sort([0, 0, *areas])[-2:]
    return int(areas.argmax()) if first > DOMINANT_AREA_RATIO * second else None


def _read_graphs(reader: Reader) -> Iterator[SceneGraph]:
    table = reader.read(ValidationReport())
    graphs = (annotation.to_graph(reader.vocabulary) for annotation in table)
    return (graph for graph in graphs if graph.relations or graph.negative_relations)


def _add_negative_pairs(
    graph: SceneGraph, distractors: list[SceneObject], verbs: Sequence[str]
) -> SceneGraph:
    """The verbs are false from a labeled person to a distractor, and from an inanimate box."""
    objects, subjects = [*graph.objects, *distractors], {r.subject for r in graph.relations}
    pairs = {(s, o) for s in subjects for o in range(len(graph.objects), len(objects))}
    pairs |= {(r.object, r.subject) for r in graph.relations if objects[r.object].label != 'person'}
    animate = {
        'person',
        *COCO_CLASSES[COCO_CLASSES.index('bird') : COCO_CLASSES.index('giraffe') + 1],
    }
    others = [
        (s, o) for s, o in permutations(range(len(objects)), 2) if objects[s].label not in animate
    ]
    pairs.update(random.Random(len(others)).sample(others, min(len(others), 1)))
    negatives = [Relation(s, verb, o) for s, o in sorted(pairs) for verb in verbs]
    return replace(graph, objects=objects, negative_relations=graph.negative_relations + negatives)


def normalize_graph(graph: SceneGraph) -> SceneGraph:
    """Use natural phrases, mark a missing image, and drop what merged aliases contradict."""
    positives, negatives = (
        {
            (r.subject, get_natural_phrase(r.predicate), r.object)
            for r in relations
            if r.subject != r.object
        }
        for relations in (graph.relations, graph.negative_relations)
    )
    return replace(
        graph,
        relations=[Relation(*triplet) for triplet in sorted(positives)],
        negative_relations=[Relation(*triplet) for triplet in sorted(negatives - positives)],
        extra={} if Path(str(graph.image)).is_file() else dict(labels_only=True),
    )


def filter_triplets(triplets: Iterable[TextTriplet], names: Config) -> Iterator[TextTriplet]:
    """Keep the triplets that lie within the corpus's vocabulary, with its phrases."""
    objects = set(names.corpus_objects)
    phrases = {canonicalize_predicate(phrase): phrase for phrase in names.corpus_predicates}
    for triplet in triplets:
        phrase = phrases.get(canonicalize_predicate(triplet.predicate))
        if phrase and {triplet.subject, triplet.object} <= objects:
            yield triplet._replace(predicate=phrase)


def write_text_triplets(triplets: Iterable[TextTriplet], directory: Path) -> None:
    counts: dict[str, Counter] = defaultdict(Counter)
    for triplet in triplets:
        counts[triplet.source][triplet.subject, triplet.predicate, triplet.object] += 1
    for source, counter in counts.items():
        with (directory / f'{source}.csv').open('w', newline='', encoding='utf-8') as file:
            rows = ((*triplet, count) for triplet, count in counter.items())
            csv.writer(file).writerows([('subject', 'predicate', 'object', 'count'), *rows])
        print(f'{source}: {counter.total():,} triplets')


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    reader = CorpusReader(get_data_dir().absolute())
    directory = reader.root / 'relation_corpus'
    directory.mkdir(exist_ok=True)
    names = Config.fromfile(NAMES_DIRECTORY / 'relation_corpus.py')
    predicates = list(names.corpus_predicates)
    triplets = list(filter_triplets(reader.read_text_triplets(), names))
    sources = dict(vrd=reader.read_vrd(), vcoco=reader.read_vcoco(), vsr=reader.read_vsr())
    sources['grounded'] = reader.ground_triplets(triplets, names.synonyms)
    graph_lists = {name: list(map(normalize_graph, graphs)) for name, graphs in sources.items()}
    images = {graph.image for name in ('vrd', 'vcoco') for graph in graph_lists[name]}
    for source, graphs in graph_lists.items():
        # An image that only VSR or a caption labels has too few labels to repay its extraction.
        graphs = [
            g if g.image in images else replace(g, extra={'labels_only': True}) for g in graphs
        ]
        write_graphs(directory / f'{source}.jsonl', graphs)
        predicates += sorted(
            {r.predicate for g in graphs for r in g.relations + g.negative_relations}
        )
        print(f'{source}: {len(graphs):,} graphs, {sum(not g.extra for g in graphs):,} with images')
    write_text_triplets(triplets, directory)
    for kind, values in dict(objects=names.corpus_objects, predicates=predicates).items():
        (directory / f'{kind}.txt').write_text('\n'.join(read_names(values)) + '\n', 'utf-8')


if __name__ == '__main__':
    with exit_on_input_error('relation_corpus.py'):
        main()
