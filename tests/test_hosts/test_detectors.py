"""The detector adapters reproduce the outputs of the original implementations."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from mmengine.config import Config
from transformers import DetrForObjectDetection

from mmrahp.encoders.hub import resolve_model_file
from mmrahp.models.detectors.mmdetection import compatibility
from mmrahp.models.detectors.mmdetection.detr import DETRAdapter, convert_transformers_weights
from mmrahp.models.detectors.mmdetection.name_prompt import NamePrompt
from mmrahp.models.task_modules.assignment import assign_columns
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from tests.test_hosts.tiny import CONFIGS, build_model, load_tiny_host_config, load_training_batch


def build_prompt(detector, names, ids):
    return NamePrompt.build(detector.language_model, detector.prompt_tokenizer, names, ids)


def compile_prompts(model):
    return model.detector.compile_vocabulary(model.vocabulary, 'sgdet')


def run_grounding_dino(detector, inputs, samples, prompts):
    maps = detector.extract_feat(detector.preprocess_batch(inputs, samples))
    return detector.run(maps, samples, prompts)


def test_converted_detr_matches_transformers():
    name = 'facebook/detr-resnet-50'
    vocabulary = Vocabulary(['Dog', 'sky', 'person'], [])
    cfg = Config.fromfile(CONFIGS / 'vrd/sgtr.py').model.detector
    detector = DETRAdapter(vocabulary=vocabulary, **cfg).eval()
    weights = safetensors.torch.load_file(resolve_model_file(name, 'model.safetensors'))
    detector.load_state_dict(convert_transformers_weights(weights, vocabulary))
    pixels = torch.randn(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    sample = SceneGraphSample(metainfo=dict(img_shape=(64, 96), batch_input_shape=(64, 96)))
    with torch.no_grad():
        outputs = detector.run(detector.extract_feat(pixels), [sample])
        reference = DetrForObjectDetection.from_pretrained(name).eval()(pixels)
    torch.testing.assert_close(outputs.boxes[-1], reference.pred_boxes, atol=1e-3, rtol=0)
    dog, person, background = 18, 1, 91
    expected = reference.logits[..., [dog, person, background]]
    torch.testing.assert_close(outputs.logits[-1][..., [0, 2, 3]], expected, atol=1e-2, rtol=0)


def test_glip_detections_match_mmdet(image_dataset, tmp_path):
    cfg = load_tiny_host_config('vs3', image_dataset, tmp_path, classifier='native')
    cfg.model.detector.test_cfg.update(score_thr=0.0, min_bbox_size=-1)
    cfg.model.detector.test_cfg.nms.update(iou_threshold=1.0, type='nms')
    model, (inputs, [sample]) = build_model(cfg).eval(), load_training_batch(cfg, 1)
    names, detector = model.vocabulary.objects[:4], model.detector
    prompt = build_prompt(detector, names, range(4))
    with torch.no_grad():
        detector.bbox_head.head.dot_product_projection_text.weight *= 20  # Breaks near ties.
        [features] = detector.extract_features(inputs)
        actual = detector.detect(features, prompt, sample, 'sgdet').objects
        images = detector.preprocess_batch(inputs, [sample])
        sample.set_metainfo(dict(text=names, custom_entities=True))
        expected = detector.predict(images, [sample], rescale=False)[0].pred_instances
    assert len(actual) == 10 and actual.labels.equal(expected.labels)
    torch.testing.assert_close(actual.scores, expected.scores)
    torch.testing.assert_close(actual.bboxes, expected.bboxes)


@pytest.fixture
def ovsgtr(image_dataset, tmp_path):
    cfg = load_tiny_host_config('ovsgtr', image_dataset, tmp_path, classifier='native')
    cfg.model.detector.encoder.fusion_layer_cfg.update(init_values=1.0)
    return build_model(cfg), *load_training_batch(cfg, 1)


def test_grounding_dino_scores_are_independent_of_name_order(ovsgtr):
    model, inputs, samples = ovsgtr
    names, scores = model.vocabulary.objects, []
    # The initial bias keeps all scores near zero, where any order would pass.
    for branch in model.detector.bbox_head.cls_branches:
        branch.bias.data.zero_()
    for ids in (range(len(names)), range(len(names))[::-1]):
        prompt = build_prompt(model.detector, names, ids)
        with torch.no_grad():
            outputs = run_grounding_dino(model.eval().detector, inputs, samples, (prompt, None))
        scores.append(prompt.compute_scores(outputs.sets[-1].token_logits))
    torch.testing.assert_close(*scores)
    assert scores[0].std(dim=2).min() > 1e-3


def test_grounding_dino_box_encoding_matches_reference_frequencies(ovsgtr):
    from mmdet.models.layers.transformer.utils import coordinate_to_encoding

    head, boxes = ovsgtr[0].detector.decoder.ref_point_head, torch.rand(1, 3, 4)
    expected = head.forward(coordinate_to_encoding(boxes, num_feats=32))
    torch.testing.assert_close(head(coordinate_to_encoding(boxes, num_feats=64)), expected)


def test_relation_token_is_independent_of_denoising_queries(ovsgtr):
    model, inputs, samples = ovsgtr
    prompts = compile_prompts(model)
    with torch.no_grad():
        with_denoising = run_grounding_dino(model.train().detector, inputs, samples, prompts)
        without_denoising = run_grounding_dino(model.eval().detector, inputs, samples, prompts)
    assert with_denoising.denoising and not without_denoising.denoising
    for name in ('relation_token', 'states'):
        actual, expected = (
            getattr(with_denoising.sets[-1], name),
            getattr(without_denoising.sets[-1], name),
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_name_prompt_marks_tokens_and_rejects_overlong_text(ovsgtr):
    detector = ovsgtr[0].detector
    prompt = build_prompt(detector, ['A_b', 'omitted', 'c.'], [2, 0])
    # [CLS] c . a b . [SEP]
    assert prompt.tokens.tolist() == [[0, 0, 0, 1, 1, 0, 0], [0] * 7, [0, 1, 0, 0, 0, 0, 0]]
    with pytest.raises(InputError, match='at most 512'):
        build_prompt(detector, ['a'] * 300, range(300))


@pytest.mark.parametrize('name', ['a' * 101, 'hot \N{SNOWMAN}'])
def test_prompt_with_unknown_token_raises(ovsgtr, name):
    detector = ovsgtr[0].detector
    assert build_prompt(detector, ['cat', name], [0]).text == 'cat. '
    with pytest.raises(InputError, match=f"cannot read the name '{name[:5]}"):
        build_prompt(detector, ['cat', name], [0, 1])


def test_prompt_masks_separate_names(ovsgtr):
    encoded = ovsgtr[0].detector.language_model(['a b. c. '])
    # [CLS] | a b . | c . | [SEP]
    blocks = [torch.ones(size, size, dtype=torch.bool) for size in (1, 3, 2, 1)]
    assert encoded['masks'][0].equal(torch.block_diag(*blocks))
    assert encoded['position_ids'].tolist() == [[0, 0, 1, 2, 0, 1, 0]]


def test_grounding_dino_boxes_keep_float32_resolution_under_autocast(ovsgtr):
    model, inputs, samples = ovsgtr
    with torch.no_grad(), torch.autocast('cpu', torch.bfloat16):
        outputs = run_grounding_dino(model.eval().detector, inputs, samples, compile_prompts(model))
    boxes = outputs.sets[-1].boxes
    assert (boxes != boxes.bfloat16()).float().mean() > 0.9


def test_proposal_ranking_with_rank_with_predicates_uses_predicate_tokens(ovsgtr):
    model, inputs, samples = ovsgtr
    detector, prompts = model.eval().detector, compile_prompts(model)
    first_predicate_index = prompts[0].tokens.shape[1]
    captured = {}

    def amplify_predicate_tokens(_encoder, _args, outputs):
        memory, text_tokens = outputs[0], outputs[1].clone()
        text_tokens[:, first_predicate_index:] *= 1000
        captured['text_tokens'] = text_tokens
        return memory, text_tokens

    detector.encoder.register_forward_hook(amplify_predicate_tokens)
    detector.memory_trans_norm.register_forward_hook(
        lambda _norm, _args, memory: captured.update(memory=memory)
    )
    proposals = {}
    for detector.rank_with_predicates in (False, True):
        with torch.no_grad():
            outputs = run_grounding_dino(detector, inputs, samples, prompts)
        memory, text_tokens = captured['memory'][0], captured['text_tokens'][0]
        ranking_tokens = (
            text_tokens if detector.rank_with_predicates else text_tokens[:first_predicate_index]
        )
        indices = (memory @ ranking_tokens.T).amax(dim=1).topk(detector.num_queries).indices
        # The tiny config scales the products by 1 / sqrt(64), and adds a bias.
        products = memory[indices] @ text_tokens[:first_predicate_index].T
        expected = products / 8 + detector.bbox_head.cls_branches[-1].bias
        torch.testing.assert_close(outputs.sets[0].token_logits[0], expected)
        proposals[detector.rank_with_predicates] = set(indices.tolist())
    assert proposals[False] != proposals[True]


def test_glip_upsamples_coarser_level_bilinearly(image_dataset, tmp_path):
    model = build_model(load_tiny_host_config('vs3', image_dataset, tmp_path, classifier='native'))
    block = model.detector.bbox_head.head.dyhead_tower[-1]
    block.attnconv, block.relu = None, torch.nn.Identity()
    fine, coarse = torch.randn(1, 32, 8, 12), torch.randn(1, 32, 4, 6)
    offset, mask = block.offset(fine).split([18, 9], dim=1)
    # `forward` bypasses the hook under test.
    from_coarse, from_fine = (
        conv.forward(level, offset=offset, mask=mask.sigmoid())
        for conv, level in zip(block.dyconvs, (coarse, fine))
    )
    upsampled = F.interpolate(from_coarse, (8, 12), mode='bilinear', align_corners=True)
    actual = block(dict(visual=[fine, coarse], lang={}))['visual'][0]
    torch.testing.assert_close(actual, (from_fine + upsampled) / 2)


def test_deformable_convolution_with_larger_offsets_reads_their_prefix():
    from mmcv.ops import ModulatedDeformConv2d

    conv, x = ModulatedDeformConv2d(2, 3, 3, padding=1), torch.randn(2, 2, 4, 5)
    offset, mask = torch.full((2, 18, 8, 10), 9.0), torch.zeros(2, 9, 8, 10)
    offset.flatten(1)[:, : 18 * 20], mask.flatten(1)[:, : 9 * 20] = 0, 1
    torch.testing.assert_close(
        conv(x, offset, mask), F.conv2d(x, conv.weight, conv.bias, padding=1)
    )


def test_cuda_focal_loss_fallback_equals_cpu_loss():
    from mmdet.models import FocalLoss

    logits, labels = torch.randn(4, 3), torch.tensor([0, 3, 2, 1])
    actual = compatibility._sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, 'none')
    torch.testing.assert_close(actual, FocalLoss(reduction='none')(logits, labels))


def test_assign_columns_is_one_to_one_until_rows_run_out():
    assert assign_columns(torch.tensor([[1.0, 2.0], [2.0, 9.0]])).tolist() == [1, 0]
    assert assign_columns(torch.tensor([[1.0, 5.0, 2.0], [4.0, 1.0, 8.0]])).tolist() == [0, 1, 0]
