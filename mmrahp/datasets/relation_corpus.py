"""Several relation datasets as tables of pairs, from which training draws batches."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import permutations
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from mmrahp.prompts.bank import canonicalize_predicate
from mmrahp.prompts.templates import stem_predicate
from mmrahp.registry import DATASETS
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.jsonl import read_graphs
from mmrahp.structures.names import read_names
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_data_dir, read_text

UNKNOWN = -1
# A text triplet that occurs n times is drawn in proportion to n to this power.
COUNT_EXPONENT = 0.7


@dataclass
class PairTable:
    """n ordered pairs of one source, labeled for its P predicates.

    Attributes:
        labels: The subject's and the object's class, [n, 2].
        targets: int8 [n, P]: 1 for true, 0 for false, or ``UNKNOWN``.
        weights: Each pair's weight in the source's distribution, [n].
        boxes: [n, 2, 4] in 0..1; [n, 0, 4] for text triplets.
        rows: The rows of the subject, the object and their union among the regions of all
            ``RelationCorpus.images``, [n, 3]; -1 without pixels.
    """

    labels: Tensor
    targets: Tensor
    weights: Tensor
    boxes: Tensor
    rows: Tensor

    def apply(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*(function(getattr(self, field.name)) for field in fields(self)))


class CorpusImage(NamedTuple):
    """An image whose regions are its ``boxes`` [m, 4] in 0..1, then the unions of ``pairs``."""

    path: str
    boxes: Tensor
    pairs: Tensor


@dataclass(frozen=True)
class Source:
    """A source's config. Sources differ in what a missing label means.

    Attributes:
        ann_file: Scene-graph JSON Lines, or a CSV file of ``subject,predicate,object,count``. A
            graph with ``"labels_only": true`` is used without its image.
        batch_size: The number of its pairs in each batch.
        exhaustive: Every triplet that a graph does not list is false. Otherwise only its
            ``negative_relations`` are.
        contrastive: Each listed pair contrasts its predicates with all others of the corpus, as a
            text triplet does.
        balanced: Draw related and unrelated pairs equally often, and reweight them in the loss.
    """

    ann_file: str
    batch_size: int
    exhaustive: bool = False
    contrastive: bool = False
    balanced: bool = True


@DATASETS.register_module()
class RelationCorpus(Dataset):
    """Each item is a whole random batch: a ``PairTable`` for each source.

    ``data_root`` holds ``objects.txt``, ``predicates.txt`` and the sources' files, as
    tools/dataset_converters/relation_corpus.py writes them.

    Args:
        sources: The arguments of :class:`Source`, by name.
        novel_predicates: Training sees no label whose predicate contains one of these, in any
            inflection, except those of ``base_predicates``.
        synonyms: Other names of object classes, which replace them with ``synonym_probability``.
        box_jitter: The standard deviation of the noise on a box's edges, relative to its sides.
        pixel_dropout: The probability that a pair is drawn without its pixels.
    """

    def __init__(
        self,
        data_root: str,
        sources: Mapping[str, dict],
        novel_predicates: Sequence[str] = (),
        base_predicates: Sequence[str] = (),
        synonyms: Mapping[str, Sequence[str]] | None = None,
        synonym_probability: float = 0.3,
        box_jitter: float = 0.03,
        pixel_dropout: float = 0.1,
        lazy_init: bool = True,
    ) -> None:
        self.root = get_data_dir() / data_root
        if not self.root.is_dir():
            raise InputError(
                f'{self.root}: no such directory; write it with '
                'tools/dataset_converters/relation_corpus.py'
            )
        self.sources = {name: Source(**cfg) for name, cfg in sources.items()}
        objects, predicates = (
            read_names(self.root / f'{n}.txt') for n in ('objects', 'predicates')
        )
        stems = {
            f' {f(name)} '
            for name in novel_predicates
            for f in (stem_predicate, canonicalize_predicate)
        }
        kept = set(map(canonicalize_predicate, base_predicates))
        novel = [p for p in predicates if any(stem in f' {stem_predicate(p)} ' for stem in stems)]
        novel = [p for p in novel if canonicalize_predicate(p) not in kept]
        self.vocabulary = Vocabulary(objects, predicates, (), novel)
        self.metainfo = dict(vocabulary=self.vocabulary.to_dict())
        self.synonyms, self.synonym_probability = synonyms or {}, synonym_probability
        self.box_jitter, self.pixel_dropout = box_jitter, pixel_dropout
        #: The predicate ids of each source's columns. Reading ``tables`` fills it and ``images``.
        self.columns: dict[str, list[int]] = {}
        self.images: list[CorpusImage] = []
        self._region_count = 0

    @cached_property
    def tables(self) -> dict[str, PairTable]:
        return {name: self._read_source(name, source) for name, source in self.sources.items()}

    def _read_source(self, name: str, source: Source) -> PairTable:
        path = self.root / source.ann_file
        is_text = path.suffix == '.csv'
        try:
            if is_text:
                pairs = list(self._read_text_pairs(path))
            else:
                pairs = [
                    p for g in read_graphs(path) for p in self._list_pairs(g, source.exhaustive)
                ]
        except KeyError as error:
            raise InputError(f'{path}: {error} is not in objects.txt or predicates.txt') from error
        if not pairs:
            raise InputError(f'{path}: contains no labeled pair')
        labels, targets_by_id, weights, boxes, rows = zip(*pairs)
        is_contrastive = is_text or source.contrastive
        base_ids = set(self.vocabulary.base_predicate_ids)
        columns = self.columns[name] = sorted(
            base_ids if is_contrastive else base_ids & set().union(*targets_by_id)
        )
        shape = len(pairs), len(self.vocabulary.predicates)
        targets = torch.full(
            shape, 0 if source.exhaustive or is_contrastive else UNKNOWN, dtype=torch.int8
        )
        entries = torch.tensor(
            [(i, *item) for i, row in enumerate(targets_by_id) for item in row.items()]
        )
        targets[entries[:, 0], entries[:, 1]] = entries[:, 2].to(torch.int8)
        box_tensor = torch.tensor(boxes, dtype=torch.float32).view(len(pairs), 2 * (not is_text), 4)
        table = PairTable(
            torch.tensor(labels),
            targets[:, columns],
            torch.tensor(weights),
            box_tensor,
            torch.tensor(rows),
        )
        # A pair whose only labels are novel predicates must not become an unrelated pair.
        is_kept = (table.targets == 1).any(dim=1) | ~(targets == 1).any(dim=1)
        is_kept &= (table.targets != UNKNOWN).any(dim=1)
        return table.apply(itemgetter(is_kept))

    def _read_text_pairs(self, path: Path) -> Iterator[tuple]:
        objects, predicates = self.vocabulary.object_ids, self.vocabulary.predicate_ids
        for row in csv.DictReader(io.StringIO(read_text(path))):
            labels = objects[normalize_name(row['subject'])], objects[normalize_name(row['object'])]
            targets_by_id = {predicates[normalize_name(row['predicate'])]: 1}
            yield labels, targets_by_id, float(row['count']) ** COUNT_EXPONENT, (), (-1, -1, -1)

    def _list_pairs(self, graph: SceneGraph, exhaustive: bool) -> Iterator[tuple]:
        """Yield each pair's classes, targets by predicate id, weight, boxes and rows."""
        count = len(graph.objects)
        targets_by_id: dict[tuple[int, ...], dict[int, int]] = {}
        if exhaustive:
            targets_by_id = {pair: {} for pair in permutations(range(count), 2)}
        for value, relations in enumerate((graph.negative_relations, graph.relations)):
            for r in relations:
                predicate_id = self.vocabulary.predicate_ids[normalize_name(r.predicate)]
                targets_by_id.setdefault((r.subject, r.object), {})[predicate_id] = value
        if not targets_by_id:
            return
        if not graph.width:
            raise InputError(f'{graph.image}: its graph needs "width" and "height"')
        size = torch.tensor([graph.width, graph.height] * 2)
        boxes = (torch.tensor([item.box for item in graph.objects]) / size).clamp(0, 1)
        labels = [self.vocabulary.object_ids[normalize_name(item.label)] for item in graph.objects]
        unions = {
            pair: i for i, pair in enumerate({tuple(sorted(pair)): None for pair in targets_by_id})
        }
        first_row, has_pixels = self._region_count, not graph.extra.get('labels_only')
        if has_pixels:
            self.images.append(CorpusImage(str(graph.image), boxes, torch.tensor(list(unions))))
            self._region_count += count + len(unions)
        box_list = boxes.tolist()
        for (s, o), values in targets_by_id.items():
            indices = s, o, count + unions[min(s, o), max(s, o)]
            rows = [first_row + index if has_pixels else -1 for index in indices]
            yield (labels[s], labels[o]), values, 1.0, (box_list[s], box_list[o]), rows

    @cached_property
    def _samplers(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each source's cumulative sampling weights, and the loss weights that undo balancing."""
        samplers = {}
        for name, table in self.tables.items():
            is_related, ratios = (table.targets == 1).any(dim=1), torch.ones_like(table.weights)
            if self.sources[name].balanced and 0 < is_related.sum() < len(is_related):
                ratios[~is_related] = (~is_related).sum() / is_related.sum()
            samplers[name] = (table.weights / ratios).double().cumsum(dim=0), ratios
        return samplers

    @cached_property
    def _synonym_ids(self) -> list[list[int]]:
        ids = self.vocabulary.object_ids
        return [[ids[name] for name in self.synonyms.get(key, [key])] for key in ids]

    @cached_property
    def _mirrored_columns(self) -> dict[str, list[int]]:
        """Each column's counterpart in a flipped image: "left of" for "right of"; else -1."""
        opposite, result = {'left': 'right', 'right': 'left'}, {}
        for name, ids in self.columns.items():
            columns = {self.vocabulary.predicates[index]: i for i, index in enumerate(ids)}
            mirrored = (re.sub(r'\b(left|right)\b', lambda m: opposite[m[0]], p) for p in columns)
            result[name] = [columns.get(predicate, -1) for predicate in mirrored]
        return result

    def __len__(self) -> int:
        """The number of distinct batches; the index is a batch's seed."""
        return 100_000

    def __getitem__(self, index: int) -> dict[str, Any]:
        generator, tables = torch.Generator().manual_seed(index), {}
        for name, (cumulative, ratios) in self._samplers.items():
            draws = torch.rand(self.sources[name].batch_size, generator=generator).double()
            rows = torch.searchsorted(cumulative, draws * cumulative[-1])
            table = replace(self.tables[name], weights=ratios).apply(itemgetter(rows))
            tables[name] = self._augment(name, table, generator) if table.boxes.numel() else table
        return dict(inputs=tables, data_samples=index)

    def _augment(self, name: str, table: PairTable, generator: torch.Generator) -> PairTable:
        count = len(table.labels)
        chances, choices = torch.rand(2, count * 2, generator=generator)
        options = [self._synonym_ids[label] for label in table.labels.flatten().tolist()]
        synonyms = torch.tensor(
            [ids[int(u * len(ids))] for ids, u in zip(options, choices.tolist())]
        )
        labels = synonyms.where(chances < self.synonym_probability, table.labels.flatten())
        flip_chances, dropout_chances = torch.rand(2, count, 1, generator=generator)
        is_flipped = flip_chances < 0.5
        mirrored = table.boxes.clone()
        mirrored[..., [0, 2]] = 1 - table.boxes[..., [2, 0]]
        boxes = mirrored.where(is_flipped[..., None], table.boxes)
        noise = torch.randn(boxes.shape, generator=generator) * self.box_jitter
        boxes = (boxes + noise * (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)).clamp(0, 1)
        padded = torch.nn.functional.pad(table.targets, (0, 1), value=UNKNOWN)
        targets = padded[:, self._mirrored_columns[name]].where(is_flipped, table.targets)
        rows = table.rows.masked_fill(dropout_chances < self.pixel_dropout, -1)
        return PairTable(labels.view(count, 2), targets, table.weights, boxes, rows)
