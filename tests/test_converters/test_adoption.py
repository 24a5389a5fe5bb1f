import copy
import json
import logging

import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image

from mmrahp.engine.adoption import adopt_detector, align_detector_classes
from mmrahp.engine.checkpoint import load_model, read_checkpoint, to_plain
from mmrahp.engine.pretrained import Pretrained
from mmrahp.engine.runner import Runner
from mmrahp.registry import MODELS
from mmrahp.utils.errors import InputError
from mmrahp.utils.resources import configs_dir

CLASS_BIAS = 'detector.roi_head.bbox_head.fc_cls.bias'
BOX_BIAS = 'detector.roi_head.bbox_head.fc_reg.bias'


def load_cfg(name):
    return Config.fromfile(configs_dir() / 'rahp' / name)


def load_pe_net(checkpoint_path, objects, task):
    cfg = load_cfg('pe_net_vg.py')
    cfg.load_from = str(checkpoint_path)
    vocabulary = dict(objects=objects, predicates=['on'], novel_objects=[], novel_predicates=[])
    cfg.model.update(vocabulary=vocabulary, task=task, classifier='native')
    cfg.model.relation_head.width = 8
    pretrained = Pretrained.from_cfg(cfg)
    adopt_detector(cfg.model, pretrained.checkpoint, pretrained.source)
    model = MODELS.build(cfg.model)
    pretrained.load_into(model, logging.getLogger(__name__))
    return model.eval()


def test_pe_net_runs_the_checkpoints_detector_with_classes_by_name(tang_checkpoint):
    model = load_pe_net(tang_checkpoint, ['Zebra', 'airplane'], 'sgdet')
    original = load_model(tang_checkpoint)
    image = torch.randint(256, (3, 40, 50), generator=torch.Generator().manual_seed(0))
    actual, expected = (m.detector.extract_features([image]) for m in (model, original))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    actual, expected = model.state_dict(), original.state_dict()
    assert torch.equal(actual[CLASS_BIAS], expected[CLASS_BIAS][[149, 0, 150]])
    assert torch.equal(actual[BOX_BIAS], expected[BOX_BIAS].view(150, 4)[[149, 0]].flatten())


def test_missing_detector_class_raises_unless_predcls_or_trainable(tang_checkpoint):
    with pytest.raises(InputError, match="lacks 1 .* 'yak'.*model.task=sgcls"):
        load_pe_net(tang_checkpoint, ['yak', 'zebra'], 'sgcls')
    model = load_pe_net(tang_checkpoint, ['yak', 'zebra'], 'predcls')
    assert model.state_dict()[CLASS_BIAS].softmax(dim=0)[0] == 0
    saved = read_checkpoint(tang_checkpoint)
    weights = align_detector_classes(model.requires_grad_(), saved, 'a.pth')
    assert weights[CLASS_BIAS][0] == saved['state_dict'][CLASS_BIAS][:-1].mean()


def test_adopt_detector_keeps_run_keys_and_replaces_architecture(tang_checkpoint):
    saved, model_cfg = (
        read_checkpoint(tang_checkpoint),
        load_cfg('detectors/faster_rcnn_vg.py').model,
    )
    original = to_plain(model_cfg)
    saved['config']['model']['detector']['backbone']['init_cfg'] = dict(type='Pretrained')
    message = adopt_detector(model_cfg, saved, 'a.pth')
    assert 'backbone.type' in message and 'data_preprocessor.mean' in message
    assert model_cfg.backbone_weights is None and 'init_cfg' not in model_cfg.detector.backbone
    assert model_cfg.detector.train_cfg.rcnn.sampler.num == 256
    assert adopt_detector(model_cfg, saved, 'a.pth') is None
    adopt_detector(model_cfg, dict(format_version=2, config=dict(model=original)), 'b.pth')
    assert to_plain(model_cfg.detector) == original['detector']
    assert 'data_preprocessor' not in model_cfg


def test_adopt_detector_rejects_untrusted_types_and_foreign_normalization(tang_checkpoint):
    saved = read_checkpoint(tang_checkpoint)
    with pytest.raises(InputError, match='another type of detector'):
        adopt_detector(load_cfg('sgtr_vg.py').model, saved, 'a.pth')
    saved['config']['model']['detector']['neck']['type'] = 'os.mkdir'
    with pytest.raises(InputError, match="its config names 'os.mkdir'"):
        adopt_detector(load_cfg('pe_net_vg.py').model, saved, 'a.pth')


def test_load_backbone_with_corrupt_file_raises(tang_checkpoint, tmp_path):
    (tmp_path / 'model.safetensors').write_bytes(b'truncated')
    with pytest.raises(InputError, match='model.backbone_weights: .*invalid or truncated'):
        load_model(tang_checkpoint).detector.load_backbone(str(tmp_path))


def write_dataset(directory):
    """Two images without relations, each with a rectangle of its class's color."""
    records = []
    for index, label in enumerate(['cat', 'dog']):
        pixels = np.full((64, 64, 3), 115, np.uint8)
        pixels[12:52, 16:48, index] = 255
        Image.fromarray(pixels).save(directory / f'{index}.png')
        objects = [dict(label=label, box=[16, 12, 47, 51])]
        records.append(json.dumps(dict(image=f'{index}.png', objects=objects, relations=[])))
    (directory / 'graphs.jsonl').write_text('\n'.join(records) + '\n')
    (directory / 'objects.txt').write_text('cat\ndog\n')
    (directory / 'predicates.txt').write_text('near\n')
    pipeline = [dict(type='LoadPhoto'), dict(type='Resize', size=(96, 96))]
    return dict(
        type='JsonLinesDataset',
        data_root=str(directory),
        ann_file='graphs.jsonl',
        pipeline=[*pipeline, dict(type='PackSceneGraph')],
        require_relations=False,
    )


def test_detector_training_and_testing_report_the_same_map(tang_checkpoint, tmp_path):
    cfg, dataset = load_cfg('detectors/faster_rcnn_vg.py'), write_dataset(tmp_path)
    for subset in ('train', 'val', 'test'):
        cfg[f'{subset}_dataloader'].num_workers = 0
        cfg[f'{subset}_dataloader'].dataset = dict(dataset, test_mode=subset != 'train')
    cfg.work_dir, cfg.train_cfg.max_iters = str(tmp_path), 2
    training_cfg = copy.deepcopy(cfg)
    training_cfg.load_from = str(tang_checkpoint)
    runner = Runner.for_training(training_cfg)
    runner.train()
    validated = runner.message_hub.get_scalar('val/mAP@50').current()
    tester = Runner.for_testing(cfg, tmp_path / 'iter_2.pth')
    assert tester.test()['mAP@50'] == validated > 0
    with pytest.raises(InputError, match='object classes, or their order, differ'):
        tester.model.set_vocabulary(dict(objects=['dog', 'cat'], predicates=[]))
