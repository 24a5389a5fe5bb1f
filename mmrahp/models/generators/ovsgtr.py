"""OvSGTR on Grounding DINO."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmrahp.models.classifiers import PairBatch
from mmrahp.models.detectors.mmdetection.set_losses import MatchCosts
from mmrahp.models.generators.host import Host, copy_missing_weights
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.task_modules.sampling import PairSampler
from mmrahp.registry import MODELS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.utils.errors import InputError


@MODELS.register_module()
class OvSGTR(Host):
    """Trains on the queries matched to ground-truth boxes, so one model serves all three tasks.

    Args:
        sampler: The arguments of :class:`PairSampler`.
        predicate_prompt: Include the predicates in the detector's text input; false if closed-set.
        retention_weight: The weight of the knowledge retention loss, if there is a teacher.
        host: The arguments of :class:`Host`.
    """

    detector_type = 'GroundingDINOAdapter'

    def __init__(
        self,
        sampler: dict,
        predicate_prompt: bool = True,
        retention_weight: float = 0.1,
        **host: Any,
    ) -> None:
        super().__init__(**host)
        self.sampler = PairSampler(**sampler)
        self.detector.predicate_prompt = predicate_prompt
        self.retention_weight = retention_weight
        # A tuple keeps the teacher out of the optimizer, DDP and the checkpoints.
        self.teacher: tuple[Any, nn.Module] | None = None

    def adapt_pretrained(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = super().adapt_pretrained(weights)
        copy_missing_weights(weights, 'detector.text_feat_map.', 'detector.relation_text_map.')
        return weights

    def set_teacher(self, weights: Mapping[str, Tensor], source: str) -> None:
        """Retain the knowledge of an OvSGTR checkpoint, whatever its classifier and vocabulary."""
        components = dict(detector=self.detector, relation_head=self.relation_head)
        teacher = copy.deepcopy(nn.ModuleDict(components)).eval().requires_grad_(False)
        # Only denoising reads the label embedding, and a teacher does not denoise.
        state = {k: w for k, w in teacher.state_dict().items() if 'label_embedding' not in k}
        if incompatible_keys := [
            k for k, w in state.items() if k not in weights or weights[k].shape != w.shape
        ]:
            raise InputError(
                f'{source}: not a valid teacher for this model: {len(incompatible_keys)} '
                f'weights, such as {incompatible_keys[0]}, are missing or have a different shape'
            )
        teacher.load_state_dict({key: weights[key] for key in state}, strict=False)
        self.teacher = (teacher['detector'], teacher['relation_head'])

    def loss(self, inputs: list[Tensor], samples: list[SceneGraphSample]) -> dict[str, Tensor]:
        vocabulary = self.compile_vocabulary(self.vocabulary, self.task)
        images = self.detector.preprocess_batch(inputs, samples)
        objects = [sample.gt_instances for sample in samples]
        pairs, labels = zip(
            *(self.sampler.sample_gt_pairs(s.gt_relations, len(s.gt_instances)) for s in samples)
        )
        targets = torch.cat(labels)
        normalizer = max(len(targets), 1)
        head_inputs = RelationInputs.from_samples(samples, objects, pairs, vocabulary)

        outputs, costs, features = _encode_pairs(
            self.detector, self.relation_head, images, samples, head_inputs
        )
        set_count = len(features)
        batch = PairBatch.from_inputs(features.flatten(0, 1), inputs, head_inputs)
        repeated: dict[str, Any] = {
            k: torch.cat([getattr(batch, k)] * set_count) for k in ('labels', 'boxes', 'image_ids')
        }
        batch = replace(batch, **repeated, reverse=None, context=outputs.sets[-1])
        losses = {
            **self.detector.compute_detection_losses(outputs, samples, costs),
            **self.classifier.loss(
                batch, self.classifier(batch), targets.repeat(set_count), normalizer
            ),
        }
        if self.teacher is not None:
            with torch.no_grad():
                *_, teacher_features = _encode_pairs(*self.teacher, images, samples, head_inputs)
            # Novel relations have no label in training, so they are among the unrelated pairs.
            distance = (features - teacher_features)[:, targets < 0].float().abs().sum()
            losses['loss_retention'] = self.retention_weight * distance / normalizer
        return losses


def _encode_pairs(
    detector: Any,
    head: nn.Module,
    images: Tensor,
    samples: list[SceneGraphSample],
    inputs: RelationInputs,
) -> tuple[Any, list[MatchCosts], Tensor]:
    """The detector's outputs, their matching costs, and the pairs' features [sets, n, D]."""
    outputs = detector.run(detector.extract_feat(images), samples, inputs.vocabulary.queries)
    costs = detector.compute_match_costs(outputs.sets, outputs.prompt, samples)
    all_states = torch.stack([queries.states for queries in outputs.sets], dim=1)
    matched_states = [
        states.take_along_dim(image_costs.assign_objects()[..., None], dim=1)
        for states, image_costs in zip(all_states, costs)
    ]
    features = []
    for queries, *set_states in zip(outputs.sets, *matched_states):
        objects = [
            InstanceData(bboxes=gt.bboxes, labels=gt.labels, features=states)
            for gt, states in zip(inputs.objects, set_states)
        ]
        features.append(head(replace(inputs, objects=objects, context=queries)))
    return outputs, costs, torch.stack(features)
