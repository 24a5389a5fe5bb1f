"""Any detector's boxes, related through one pass of the encoder."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from mmrahp.datasets.relation_corpus import UNKNOWN, CorpusImage, PairTable, RelationCorpus
from mmrahp.encoders.siglip import extract_cached_tokens
from mmrahp.encoders.tensor_cache import compute_cached_tensors
from mmrahp.models.classifiers import PairBatch
from mmrahp.models.classifiers.union_rahp import REFERENCE_PAIR_COUNT
from mmrahp.models.detectors import Detections, get_input_objects
from mmrahp.models.generators.two_stage import TwoStageGenerator
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.vocabulary import CompiledVocabulary, PredictionRequest, Task
from mmrahp.registry import MODELS
from mmrahp.structures.photos import load_image
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

WHITENING_SAMPLE_COUNT = 20_000


class RegionFeatures(NamedTuple):
    """An image's encoder ``tokens`` [patches, d], and its detector features if they were needed."""

    tokens: Tensor
    detector: Any


class CorpusFeatures(NamedTuple):
    """Each source's ``columns`` among the base predicates, and the corpus's region features."""

    columns: dict[str, Tensor]
    reduced: Tensor
    union: Tensor
    reference_pairs: PairTable


@MODELS.register_module()
class RegionGenerator(TwoStageGenerator):
    """Joins a frozen detector, a ``RegionHead`` and a ``UnionRAHPClassifier``.

    It trains on a ``RelationCorpus``, with ``RelationCorpusHook``.

    Args:
        sources: For each source of the corpus, ``bce_weight`` and ``softmax_weight``, the weights
            of its two losses, and the keys that ``SourcePrior`` reads.
        cache_tokens: Keep the tokens of test images in the feature cache.
    """

    classifier: Any
    independent_objects = True

    def __init__(
        self, sources: Mapping[str, dict], classifier: dict, cache_tokens: bool = False, **base: Any
    ) -> None:
        super().__init__(classifier=dict(classifier, sources=sources), **base)
        self.detector.requires_grad_(False)
        self.sources, self.cache_tokens = sources, cache_tokens
        self._corpus: CorpusFeatures | None = None

    def extract_features(self, images: Sequence[Tensor], task: Task = 'sgdet') -> list[Any]:
        encoder: Any = self.encoder
        if self.cache_tokens:
            tokens = [extract_cached_tokens(encoder, image) for image in images]
        else:
            # One image at a time, so that a result does not depend on its batch.
            tokens = [encoder.extract_tokens([image])[0] for image in images]
        features = [None] * len(images) if task == 'predcls' else super().extract_features(images)
        return list(map(RegionFeatures, tokens, features))

    def get_salience(self, predicate: str) -> float:
        return self.classifier.priors['source'].compute_salience(predicate)

    def set_feature_caching(self, enabled: bool) -> None:
        super().set_feature_caching(enabled)
        self.cache_tokens = enabled

    def detect(
        self, image: Tensor, features: Any, sample: SceneGraphSample, request: PredictionRequest
    ) -> Detections:
        tokens, detector_features = features
        if request.task == 'predcls':
            return Detections(get_input_objects(sample), tokens)
        if detector_features is None:
            [detector_features] = self.detector.extract_features([image])
        return Detections(super().detect(image, detector_features, sample, request).objects, tokens)

    def relate(self, images: Sequence[Tensor], inputs: RelationInputs) -> PairBatch:
        """``inputs`` holds one image, and its tokens as the context."""
        head, [objects], [pairs] = self.relation_head, inputs.objects, inputs.pairs
        boxes = objects.bboxes / inputs.image_sizes.repeat(1, 2)
        reduced, union = head.reduce_regions(head.pool_regions(inputs.context, boxes, pairs))
        count = boxes.shape[0]
        regions = torch.cat([reduced[pairs], reduced[count:, None]], dim=1)
        batch = super().relate(images, replace(inputs, context=regions))
        return replace(batch, union=union[count:])

    @torch.no_grad()
    def attach_corpus(self, corpus: RelationCorpus) -> None:
        """Pool the corpus's regions and, unless a checkpoint has set them, fit the statistics."""
        if corpus.sources.keys() != self.sources.keys():
            raise InputError(
                f'model.sources has {", ".join(self.sources)}, but the corpus has '
                f'{", ".join(corpus.sources)}'
            )
        head, tables, prior = self.relation_head, corpus.tables, self.classifier.priors['source']
        if not corpus.images:
            raise InputError(f'{corpus.root}: none of its graphs has an image')
        regions = torch.cat([self._pool_image(i) for i in tqdm(corpus.images, 'Pooling', delay=2)])
        base_ids = torch.tensor(self.vocabulary.base_predicate_ids)
        columns = {
            k: torch.searchsorted(base_ids, torch.tensor(v)) for k, v in corpus.columns.items()
        }
        generator = torch.Generator().manual_seed(0)
        if not head.name_whitening.components.any():
            indices = torch.randperm(len(regions), generator=generator)[:WHITENING_SAMPLE_COUNT]
            head.fit_statistics(self.vocabulary.objects, regions[indices])
            self.classifier.fit_adapter()
        for name, table in tables.items():
            prior.count_targets(name, columns[name], table.targets, table.weights)
        parts = [head.reduce_regions(part.to(self.encoder.device)) for part in regions.split(8192)]
        reduced, union = torch.cat([p[0] for p in parts]), torch.cat([p[1].half() for p in parts])
        self._corpus = CorpusFeatures(
            columns,
            reduced,
            union,
            _draw_reference_pairs(tables, self.sources, generator),
        )
        self.clear_memo()

    def _pool_image(self, item: CorpusImage) -> Tensor:
        encoder: Any = self.encoder
        image = torch.from_numpy(np.array(load_image(item.path))).permute(2, 0, 1)

        def pool() -> dict[str, Tensor]:
            boxes, pairs = item.boxes.to(encoder.device), item.pairs.to(encoder.device)
            tokens = extract_cached_tokens(encoder, image)
            return dict(regions=self.relation_head.pool_regions(tokens, boxes, pairs).half())

        layout = hashlib.sha256(item.boxes.numpy().tobytes() + item.pairs.numpy().tobytes())
        namespace = repr(('corpus-regions', encoder.name, encoder.dtype, layout.hexdigest()))
        return compute_cached_tensors(namespace, image, pool)['regions']

    def _encode_table(self, table: PairTable, vocabulary: CompiledVocabulary) -> PairBatch:
        if self._corpus is None:
            raise InputError('RegionGenerator trains on a RelationCorpus, with RelationCorpusHook')
        head, reduced, union = self.relation_head, self._corpus.reduced, self._corpus.union
        names = vocabulary.embeddings[table.labels]
        if not table.boxes.numel():
            return PairBatch(head.encode_pairs(names, None, None), table.labels)
        has_pixels = table.rows[:, :1] >= 0
        features = head.encode_pairs(names, table.boxes, reduced[table.rows], has_pixels)
        return PairBatch(features, table.labels, union=union[table.rows[:, 2]].float() * has_pixels)

    def compile_components(self, vocabulary: Vocabulary, task: Task) -> CompiledVocabulary:
        if not self.training:
            return super().compile_components(vocabulary, task)
        head = self.relation_head
        embeddings = self.memoize(vocabulary.objects, lambda: head.compile_vocabulary(vocabulary))
        return CompiledVocabulary(
            vocabulary, None, embeddings, self.classifier.compile_vocabulary(vocabulary)
        )

    def loss(self, inputs: Any, samples: Any) -> dict[str, Tensor]:
        """``inputs`` maps each source to a list with one ``PairTable``."""
        vocabulary, losses = self.compile_vocabulary(self.vocabulary, 'predcls'), {}
        for name, [table] in inputs.items():
            table, cfg = (
                table.apply(lambda values: values.to(self.encoder.device)),
                self.sources[name],
            )
            pairs = self._encode_table(table, vocabulary)
            if not cfg.get('bce_weight'):
                pairs.union = None  # Comparing U with every predicate's prompts is slow.
            assert self._corpus is not None
            columns = self._corpus.columns[name].to(self.encoder.device)
            logits = self.classifier.score_source(pairs, vocabulary.prompts, name, columns).logits
            is_known, positives = table.targets != UNKNOWN, (table.targets == 1).float()
            errors = F.binary_cross_entropy_with_logits(
                logits, positives, is_known.float(), reduction='none'
            )
            log_probabilities = logits.masked_fill(~is_known, -1e4).log_softmax(dim=1)
            softmax_loss = -(log_probabilities * positives).sum() / positives.sum().clamp(min=1)
            bce_loss = (errors.sum(dim=1) * table.weights).mean()
            losses[f'loss_{name}'] = (
                cfg.get('bce_weight', 0) * bce_loss + cfg.get('softmax_weight', 0) * softmax_loss
            )
        return losses

    @torch.no_grad()
    def update_reference_pairs(self) -> None:
        """Store the present features of the pairs that calibrate novel predicates."""
        assert self._corpus is not None
        table = self._corpus.reference_pairs.apply(lambda values: values.to(self.encoder.device))
        vocabulary = self.compile_vocabulary(self.vocabulary, 'predcls')
        self.relation_head.eval()
        pairs = self._encode_table(table, vocabulary)
        self.relation_head.train(self.training)
        self.classifier.store_reference_pairs(pairs, vocabulary.prompts)


def _draw_reference_pairs(
    tables: Mapping[str, PairTable], sources: Mapping[str, dict], generator: torch.Generator
) -> PairTable:
    """Related pairs with pixels, from the complete sources whose intercepts apply at test time."""
    parts = []
    for name, table in tables.items():
        mask = (table.targets == 1).any(dim=1) & (table.rows[:, 0] >= 0)
        if sources[name].get('prior_weight') and sources[name].get('bce_weight'):
            parts.append(replace(table, targets=mask).apply(itemgetter(mask)))
    if not sum(len(part.labels) for part in parts):
        raise InputError(
            'model.sources: no source with a prior_weight and a bce_weight has '
            'a relation with pixels'
        )
    joined = PairTable(*map(torch.cat, zip(*(vars(part).values() for part in parts))))
    indices = torch.randint(len(joined.labels), (REFERENCE_PAIR_COUNT,), generator=generator)
    return joined.apply(itemgetter(indices))
