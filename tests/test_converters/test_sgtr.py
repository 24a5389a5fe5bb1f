import pytest
import torch

from mmrahp.engine.checkpoint import load_model
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import write_json
from tests.test_converters import releases
from tools.model_converters import sgtr_detr


def test_open_images_detr_keeps_its_layers_input_and_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('MMRAHP_DATA', str(tmp_path))
    names = [f'class {index}' for index in range(601)]
    write_json('oiv6/annotations/categories_dict.json', dict(obj=names, rel=['on']))
    write_json('oiv6/annotations/vrd-train-anno.json', [])
    weights = releases.build_sgtr_weights(class_count=601)
    torch.save(dict(model=weights), 'detr.pth')
    sgtr_detr.main(['detr.pth', *releases.format_options(releases.SGTR_OPTIONS)])

    model = load_model('work_dirs/pretrained/detr_oiv6.pth')
    assert list(model.vocabulary.objects) == names
    state, layer = model.detector.state_dict(), 'transformer.decoder.layers.1'
    for actual, original in {
        'backbone.layer2.0.downsample.1': 'backbone.res3.0.shortcut.norm',
        'decoder.layers.1.cross_attn.attn.out_proj': f'{layer}.multihead_attn.out_proj',
        'decoder.layers.1.norms.1': f'{layer}.norm2',
        'bbox_head.reg_ffn.layers.1': 'bbox_embed.layers.1',
        'bbox_head.fc_cls': 'class_embed',
    }.items():
        assert torch.equal(state[f'{actual}.weight'], weights[f'{original}.weight'])
    assert model.detector.backbone.layer2[0].conv1.stride == (2, 2)
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(3, 1, 1)
    batch = model.detector.preprocess_batch([red], [])
    assert batch.flatten().tolist() == pytest.approx([-103.53, -116.28, 255 - 123.675])


def test_convert_with_other_format_names_its_converter(tmp_path):
    torch.save(dict(model=releases.build_tang_weights()), tmp_path / 'a.pth')
    with pytest.raises(InputError, match='use tang_faster_rcnn.py'):
        sgtr_detr.main([str(tmp_path / 'a.pth')])
