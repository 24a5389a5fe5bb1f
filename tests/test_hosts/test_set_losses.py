"""The losses of all decoder layers at once equal the sums of each layer's."""

import pytest
import torch
from mmengine.structures import InstanceData

from mmrahp.models.relation_heads.sgtr import RelationQueries, select_image_queries
from mmrahp.models.task_modules import sgtr_matching as matching
from tests.test_devices.synthetic import write_tiny_dataset
from tests.test_hosts.tiny import (
    build_model,
    diversify_queries,
    load_tiny_host_config,
    load_training_batch,
)


@pytest.fixture(scope='module')
def tiny_dataset(tmp_path_factory):
    return write_tiny_dataset(tmp_path_factory.mktemp('tiny_dataset'))


def compute_detr_losses(model, maps, samples):
    detector = model.detector
    outputs = detector.run(maps, samples)
    targets = [s.gt_instances for s in samples], [s.metainfo for s in samples]
    layers = zip(outputs.logits, outputs.boxes)
    expected = [detector.bbox_head.loss_by_feat_single(*layer, *targets) for layer in layers]
    return detector.compute_detection_losses(outputs, samples), expected


def compute_grounding_dino_losses(model, maps, samples):
    detector, head = model.detector, model.detector.bbox_head
    outputs = detector.run(maps, samples, detector.compile_vocabulary(model.vocabulary, 'sgdet'))
    costs = detector.compute_match_costs(outputs.sets, outputs.prompt, samples)
    head.max_text_len = outputs.prompt.tokens.shape[1]
    head.text_masks = torch.ones(len(samples), head.max_text_len)
    for gt in (sample.gt_instances for sample in samples):
        gt.positive_maps = outputs.prompt.tokens[gt.labels]
        gt.text_token_mask = torch.ones_like(gt.positive_maps)
    targets = [s.gt_instances for s in samples], [s.metainfo for s in samples]
    expected = [head.loss_by_feat_single(s.token_logits, s.boxes, *targets) for s in outputs.sets]
    logits, boxes, meta = outputs.denoising
    expected += zip(*head.loss_dn(logits, boxes, *targets, meta))
    return detector.compute_detection_losses(outputs, samples, costs), expected


@pytest.mark.parametrize(
    ('host', 'compute_losses'),
    [('sgtr', compute_detr_losses), ('ovsgtr', compute_grounding_dino_losses)],
)
def test_detection_losses_equal_mmdetection_losses(host, compute_losses, tiny_dataset, tmp_path):
    cfg = load_tiny_host_config(host, tiny_dataset, tmp_path, classifier='native')
    model = diversify_queries(build_model(cfg)).train()
    # 20 objects are more than there are queries.
    for object_counts in [(4, 2), (0, 3), (0, 0), (20, 1)]:
        images, samples = load_training_batch(cfg)
        for sample, count in zip(samples, object_counts):
            sample.gt_instances = sample.gt_instances[torch.arange(count) % 4]
        samples[1].set_metainfo(dict(img_shape=(90, 80)))
        maps = model.detector.extract_feat(model.detector.preprocess_batch(images, samples))
        actual, layers = compute_losses(model, maps, samples)
        expected = [sum(term.item() for term in terms) for terms in zip(*layers)]
        assert [loss.item() for loss in actual.values()] == pytest.approx(expected, rel=1e-4)


def test_triplet_losses_of_all_layers_equal_weighted_sum():
    torch.manual_seed(0)
    boxes = torch.rand(4, 2, 2).sort(dim=1).values.flatten(1)
    entities = InstanceData(boxes=boxes, labels=torch.arange(4), probabilities=torch.eye(4))
    endpoints = torch.tensor([[2, 0], [0, 1], [3, 0]])
    gt = InstanceData(boxes=boxes[endpoints], labels=endpoints, entity_indices=endpoints)
    shapes = [(1,), (2, 2), (2, 5), (2, 4), (2, 4)]
    layers = [RelationQueries(*(torch.rand(1, 6, *shape) for shape in shapes)) for _ in range(3)]
    criterion = matching.TripletCriterion(candidates=2)

    def compute_losses(layers):
        [queries] = select_image_queries(layers, [4])
        matrix = matching.compute_correspondence(queries, entities, (100, 100))
        scores = queries.features.expand(-1, 3)
        indices = criterion.match(queries, scores, matrix, entities, gt, len(layers))
        return torch.stack([*criterion.compute_losses(queries, *indices, gt, entities).values()])

    first, second, last = (compute_losses([layer]) for layer in layers)
    torch.testing.assert_close(compute_losses(layers), 0.5 * (first + second) + last)
