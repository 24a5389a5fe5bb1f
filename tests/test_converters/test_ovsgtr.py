from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F

from mmrahp.engine.checkpoint import load_model, read_checkpoint
from mmrahp.utils.errors import InputError
from tests.test_converters import releases
from tools.model_converters import ovsgtr


@pytest.fixture(scope='module')
def bert_directory(tmp_path_factory):
    return tmp_path_factory.mktemp('bert')


@pytest.fixture(scope='module')
def bert(bert_directory):
    return releases.write_bert(bert_directory)


@pytest.fixture
def convert(tmp_path, bert_directory):
    def convert_content(content, *arguments):
        torch.save(content, tmp_path / 'a.pth')
        options = {**releases.OVSGTR_OPTIONS, 'language_model.name': bert_directory}
        paths = [str(tmp_path / 'a.pth'), str(tmp_path / 'b.pth')]
        ovsgtr.main([*paths, *arguments, *releases.format_options(options)])
        return tmp_path / 'b.pth'

    return convert_content


def test_open_vocabulary_model_keeps_its_layers_and_split(bert, convert):
    weights = releases.build_ovsgtr_weights(bert, closed_set=False)
    args = Namespace(sgg_mode='ovr', sg_ovd_mode=False, sg_ovr_mode=True)
    model = load_model(convert(dict(model=weights, args=args)))
    assert (len(model.vocabulary.novel_objects), len(model.vocabulary.novel_predicates)) == (0, 15)
    detector, layer = model.detector, model.detector.decoder.layers[1]
    names = ['norm2', 'catext_norm', 'norm1', 'norm3', 'norm12']
    for name, norm in zip(names, [*layer.norms, layer.relation_norm], strict=True):
        assert torch.equal(norm.weight, weights[f'transformer.decoder.layers.1.{name}.weight'])
    assert torch.equal(detector.relation_token.weight[1], weights['rln_embed.weight'][0, 32:])
    expected = weights['transformer.enc_out_bbox_embed.layers.2.weight']
    assert torch.equal(detector.bbox_head.reg_branches[-1][4].weight, expected)

    # Swin joins the pixels of a patch in the order (0, 0), (1, 0), (0, 1), (1, 1).
    patch, name = torch.arange(8.0).view(2, 2, 2) ** 2, 'backbone.0.layers.0.downsample'
    joined = torch.cat([patch[0, 0], patch[1, 0], patch[0, 1], patch[1, 1]])
    joined = F.layer_norm(joined, [8], weights[f'{name}.norm.weight'], weights[f'{name}.norm.bias'])
    actual, _ = detector.backbone.stages[0].downsample(patch.view(1, 4, 2), (2, 2))
    torch.testing.assert_close(actual.flatten(), weights[f'{name}.reduction.weight'] @ joined)


def test_closed_set_model_has_its_background_last(bert, convert):
    weights = releases.build_ovsgtr_weights(bert, closed_set=True)
    saved = read_checkpoint(convert(dict(model=weights), '--mode', 'ovd'))
    assert len(saved['vocabulary']['novel_objects']) == 45
    assert saved['config']['model']['classifier'] == 'closed_set'
    order, state = [*range(1, 51), 0], saved['state_dict']
    assert torch.equal(state['classifier.linear.bias'], weights['rln_classifier.bias'][order])
    expected = weights['rln_freq_bias.obj_baseline.weight'][4 * 151 + 8, order]
    assert torch.equal(state['classifier.table'][3, 7], expected)


def test_convert_rejects_unknown_mode_and_differing_aliases(bert, convert):
    weights = releases.build_ovsgtr_weights(bert, closed_set=False)
    with pytest.raises(InputError, match='give --mode'):
        convert(dict(model=weights))
    weights['rln_embed.weight'] = weights['rln_embed.weight'] + 1
    with pytest.raises(InputError, match='differs from its alias rln_embed.weight'):
        convert(dict(model=weights), '--mode', 'ovr')
