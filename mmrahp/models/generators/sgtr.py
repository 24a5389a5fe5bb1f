"""SGTR+ on DETR."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmrahp.models.classifiers import PairBatch, PredicateClassifier, PredicateOutput
from mmrahp.models.detectors.mmdetection.common import denormalize_boxes
from mmrahp.models.detectors.mmdetection.detr import convert_transformers_weights
from mmrahp.models.generators.host import Host, copy_missing_weights
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.relation_heads.sgtr import RelationQueries, select_image_queries
from mmrahp.models.task_modules import sgtr_matching as matching
from mmrahp.models.task_modules.ranking import rank_triplets
from mmrahp.models.vocabulary import CompiledVocabulary
from mmrahp.registry import MODELS
from mmrahp.structures.sample import SceneGraphSample

SAME_ENTITY_GIOU = 0.95
# Key prefixes in DETR's box head -> in an entity indicator's MLP.
BOX_LAYERS = {'reg_ffn.layers.0.0.': '0.', 'reg_ffn.layers.1.': '3.', 'fc_reg.': '6.'}


@MODELS.register_module()
class SGTR(Host):
    """Relation queries are decoded in parallel with DETR's entities, then assembled with them.

    Args:
        criterion: The arguments of :class:`TripletCriterion`.
        test_candidates: The number of subjects and of objects for each query at test time.
        one_predicate: Keep only each query's top predicate, as on Open Images. Otherwise the top
            Q (query, predicate) entries are kept, where Q is the number of queries.
        host: The arguments of :class:`Host`.
    """

    detector_type = 'DETRAdapter'

    def __init__(
        self, criterion: dict, test_candidates: int = 3, one_predicate: bool = False, **host: Any
    ) -> None:
        host['data_preprocessor'] = {'pad_size_divisor': 1, **(host.get('data_preprocessor') or {})}
        super().__init__(**host)
        self.criterion = matching.TripletCriterion(**criterion)
        self.test_candidates = test_candidates
        self.one_predicate = one_predicate

    def get_head_arguments(self) -> dict[str, Any]:
        sizes = dict(num_objects=len(self.vocabulary.objects), width=self.detector.feature_dim)
        return super().get_head_arguments() | sizes

    def adapt_pretrained(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = super().adapt_pretrained(convert_transformers_weights(weights, self.vocabulary))
        head = 'detector.bbox_head.'
        for role in range(2):
            copy_missing_weights(weights, f'{head}fc_cls.', f'relation_head.role_classes.{role}.')
            for source, layer in BOX_LAYERS.items():
                copy_missing_weights(
                    weights, head + source, f'relation_head.role_boxes.{role}.{layer}'
                )
        return weights

    def loss(self, inputs: list[Tensor], samples: list[SceneGraphSample]) -> dict[str, Tensor]:
        vocabulary, detector = self.compile_vocabulary(self.vocabulary, self.task), self.detector
        maps = detector.extract_feat(detector.preprocess_batch(inputs, samples))
        outputs = detector.run(maps, samples)
        entities = [
            detector.select_objects(outputs, i, s, self.task) for i, s in enumerate(samples)
        ]
        layers = self.relation_head(
            RelationInputs.from_samples(samples, entities, (), vocabulary, outputs)
        )
        batch = self._build_pair_batch(inputs, layers, samples, vocabulary)
        output = self.classifier(batch)
        shape = (len(layers), *layers[0].features.shape[:2])
        probabilities = self.classifier.probabilities(output).detach().unflatten(0, shape)
        probabilities = probabilities.transpose(0, 1).flatten(1, 2)

        targets = torch.full(probabilities.shape[:2], -1, device=probabilities.device)
        relation_count = max(sum(len(sample.gt_relations) for sample in samples), 1)
        losses: Any = defaultdict(float, detector.compute_detection_losses(outputs, samples))
        image_queries = select_image_queries(layers, list(map(len, entities)))
        for index, (sample, objects, queries) in enumerate(zip(samples, entities, image_queries)):
            entity_indices = torch.arange(len(objects), device=targets.device)
            if self.task == 'sgdet':
                entity_indices = detector.match(outputs, index, sample)
            gt = _get_gt_endpoints(sample, entity_indices)
            gt_predicates = sample.gt_relations.labels
            query_indices = gt_indices = gt_predicates.new_zeros(len(layers), 0)
            if len(gt_predicates):
                matrix = matching.compute_correspondence(queries, objects, sample.ori_shape)
                scores = probabilities[index][:, gt_predicates]
                query_indices, gt_indices = self.criterion.match(
                    queries, scores, matrix, objects, gt, len(layers)
                )
            targets[index, query_indices] = gt_predicates[gt_indices]
            terms = self.criterion.compute_losses(queries, query_indices, gt_indices, gt, objects)
            for name, term in terms.items():
                losses[name] += term / relation_count
        targets = targets.unflatten(1, (len(layers), -1)).transpose(0, 1)
        return {**losses, **self._compute_predicate_losses(batch, output, targets, relation_count)}

    def _compute_predicate_losses(
        self, batch: PairBatch, output: PredicateOutput, targets: Tensor, relation_count: int
    ) -> dict[str, Tensor]:
        """All queries of all layers are classified; only the matched ones are distilled."""
        layer_count, _, query_count = targets.shape
        targets = targets.flatten()
        matched = (targets >= 0).nonzero()[:, 0]

        def select_matched(value: Any) -> Any:
            fields = {k: v[matched] for k, v in vars(value).items() if isinstance(v, Tensor)}
            return replace(value, **fields)

        matched_batch, matched_output = select_matched(batch), select_matched(output)
        losses = self.classifier.loss(matched_batch, matched_output, targets[matched])
        is_softmax = self.classifier.predicate_loss.background
        normalizer = None if is_softmax else relation_count / query_count
        loss = PredicateClassifier.loss(self.classifier, batch, output, targets, normalizer)
        losses['loss_predicate'] = loss['loss_predicate'] * (layer_count if is_softmax else 1)
        return losses

    def select_pairs(self, objects: InstanceData) -> Tensor:
        """None: the relation queries predict their pairs."""
        return objects.labels.new_zeros(0, 2)

    def predict_relations(
        self, image: Tensor, sample: SceneGraphSample, inputs: RelationInputs
    ) -> None:
        request, [objects] = self.get_request(sample), inputs.objects
        last = self.relation_head(inputs)[-1]
        output = self.classifier.predict(
            self._build_pair_batch([image], [last], [sample], inputs.vocabulary)
        )
        entries = self._keep_top_entries(self.classifier.probabilities(output))

        [queries] = select_image_queries([last], [len(objects)])
        is_learned = queries.assembly_logits is not None
        matrix = matching.compute_correspondence(queries, objects, sample.ori_shape)
        weights, pairs = matching.assemble_pairs(matrix, self.test_candidates, is_learned)
        # A learned M holds probabilities, so it multiplies the score. SGTR's formula does not.
        weights = weights if is_learned else torch.ones_like(weights)
        probabilities = (entries[:, None] * weights.prod(dim=2, keepdim=True)).flatten(0, 1)
        pairs = pairs.flatten(0, 1)
        is_distinct = pairs[:, 0] != pairs[:, 1]
        if request.task == 'sgdet':
            gious = matching.compute_giou(objects.boxes, objects.boxes)
            is_distinct &= gious[pairs.unbind(1)] < SAME_ENTITY_GIOU
        pairs, probabilities = pairs[is_distinct], probabilities[is_distinct]
        self.add_prediction(sample, objects, pairs, probabilities)
        if request.task == 'sgdet':
            # Ranked again with a larger K, since duplicate triplets are then dropped.
            ranked = rank_triplets(
                pairs, probabilities, objects.scores, 3 * request.top, request.predicates_per_pair
            )
            sample.pred_relations = matching.suppress_triplets(ranked, objects)
        sample.pred_relations = sample.pred_relations[sample.pred_relations.scores > 0]

    def _keep_top_entries(self, probabilities: Tensor) -> Tensor:
        """Zero the (query, predicate) entries [Q, P] that yield no triplet."""
        if self.one_predicate:
            threshold = probabilities.amax(dim=1, keepdim=True)
        else:
            threshold = probabilities.flatten().topk(len(probabilities)).values[-1]
        return probabilities * (probabilities >= threshold)

    def _build_pair_batch(
        self,
        inputs: list[Tensor],
        layers: list[RelationQueries],
        samples: list[SceneGraphSample],
        vocabulary: CompiledVocabulary,
    ) -> PairBatch:
        """All queries, by layer, image and query. All layers share the last one's crops."""
        last = layers[-1]
        boxes = [denormalize_boxes(b.detach(), s.img_shape) for b, s in zip(last.boxes, samples)]
        ids = torch.arange(len(inputs), device=last.boxes.device)
        return PairBatch(
            features=torch.cat([queries.features.flatten(0, 1) for queries in layers]),
            labels=last.logits[..., :-1].argmax(dim=3).flatten(0, 1).repeat(len(layers), 1),
            boxes=torch.cat(boxes * len(layers)),
            images=inputs,
            image_ids=ids.repeat_interleave(last.boxes.shape[1]).repeat(len(layers)),
            vocabulary=vocabulary,
        )


def _get_gt_endpoints(sample: SceneGraphSample, entity_indices: Tensor) -> InstanceData:
    """``entity_indices`` [m] is the entity that is matched to each ground-truth object."""
    gt, pairs = sample.gt_instances, sample.gt_relations.pairs
    boxes = gt.bboxes / gt.bboxes.new_tensor(sample.img_shape[::-1] * 2)
    return InstanceData(
        boxes=boxes[pairs], labels=gt.labels[pairs], entity_indices=entity_indices[pairs]
    )
