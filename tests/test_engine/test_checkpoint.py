import os

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from safetensors.torch import load_file, save_file

from mmrahp import SceneGraphInferencer
from mmrahp.encoders.hub import resolve_model_file
from mmrahp.engine import checkpoint as checkpoints
from mmrahp.utils.errors import InputError

CONTENT = dict(config={'model': {'type': 'A'}}, vocabulary=None, state_dict={'w': torch.ones(2)})


@pytest.mark.parametrize('name', ['a.pth', 'a.safetensors'])
def test_checkpoint_round_trip_keeps_content(tmp_path, name):
    checkpoints.write_checkpoint(tmp_path / name, CONTENT)
    saved = checkpoints.read_checkpoint(tmp_path / name)
    assert saved.pop('state_dict')['w'].tolist() == [1, 1]
    assert saved == dict(config=CONTENT['config'], vocabulary=None, format_version=3)


def test_read_weights_file_rejects_pickled_call_without_running_it(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    torch.save({'state_dict': {}, 'meta': MakesDirectory()}, tmp_path / 'a.pth')
    with pytest.raises(InputError, match='a.pth: not a checkpoint of plain tensors'):
        checkpoints.read_weights_file(tmp_path / 'a.pth')
    assert not (tmp_path / 'ran').exists()


@pytest.mark.parametrize('nested', [False, True])
def test_load_model_rejects_function_as_type(tmp_path, nested):
    call = {'type': 'os.mkdir', 'path': str(tmp_path / 'ran')}
    model = {'type': 'OwlViTGenerator', 'parts': [call]} if nested else call
    checkpoints.write_checkpoint(tmp_path / 'a.pth', {**CONTENT, 'config': {'model': model}})
    with pytest.raises(InputError, match='os.mkdir'):
        checkpoints.load_model(tmp_path / 'a.pth')
    assert not (tmp_path / 'ran').exists()


def test_read_weights_file_skips_mmdetection_logs(tmp_path):
    hub = {'log_scalars': {'loss': HistoryBuffer([1.0], [1])}, 'best': np.float64(0.5)}
    torch.save({'state_dict': {'w': torch.ones(2)}, 'message_hub': hub}, tmp_path / 'a.pth')
    assert checkpoints.read_weights_file(tmp_path / 'a.pth')['state_dict']['w'].tolist() == [1, 1]


@pytest.mark.parametrize('name', ['a.pth', 'a.safetensors'])
def test_read_checkpoint_names_truncated_file(tmp_path, name):
    path = tmp_path / name
    checkpoints.write_checkpoint(path, CONTENT)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=f'{name}: not a checkpoint'):
        checkpoints.read_checkpoint(path)


def test_read_checkpoint_rejects_newer_format(tmp_path):
    torch.save({**CONTENT, 'format_version': 4}, tmp_path / 'a.pth')
    with pytest.raises(InputError, match='needs a newer mmrahp'):
        checkpoints.read_checkpoint(tmp_path / 'a.pth')


def test_load_strict_weights_lists_incompatible_keys():
    weights = {'weight': torch.ones(3, 3), 'other': torch.ones(1)}
    message = r'1 missing \(bias\); 1 unexpected \(other\); 1 of another shape \(weight\)'
    with pytest.raises(InputError, match=message):
        checkpoints.load_strict_weights(torch.nn.Linear(2, 2), weights, 'a.pth')


@pytest.mark.parametrize('name', ['a.pth', 'a.safetensors'])
def test_external_weights_are_omitted_and_restored(tmp_path, monkeypatch, name):
    repository = 'timm/resnet18.a1_in1k'
    external = load_file(resolve_model_file(repository, 'model.safetensors'))
    weights = {f'net.{key}': weight for key, weight in external.items()}
    weights['net.fc.bias'] = torch.ones(1000)  # as if trained
    source = dict(repository=repository, prefix='net.')
    checkpoints.write_checkpoint(
        tmp_path / name, dict(CONTENT, state_dict=weights, published=source)
    )
    assert (tmp_path / name).stat().st_size < 20_000
    reopened = checkpoints.read_weights_file(tmp_path / name)['state_dict']
    torch.testing.assert_close(reopened, weights, rtol=0, atol=0)

    monkeypatch.setenv('MMRAHP_MODELS', str(tmp_path))
    (tmp_path / repository).mkdir(parents=True)
    other = {**external, 'bn1.bias': torch.zeros(64)}
    save_file(other, tmp_path / repository / 'model.safetensors')
    with pytest.raises(InputError, match='another version of timm/resnet18'):
        checkpoints.read_checkpoint(tmp_path / name)


def test_external_weights_from_local_directory_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv('MMRAHP_MODELS', str(tmp_path))
    (tmp_path / 'my/net').mkdir(parents=True)
    save_file(CONTENT['state_dict'], tmp_path / 'my/net/model.safetensors')
    source = dict(repository='my/net', prefix='')
    checkpoints.write_checkpoint(tmp_path / 'a.pth', dict(CONTENT, published=source))
    assert list(torch.load(tmp_path / 'a.pth')['state_dict']) == ['w']


@pytest.mark.parametrize('name', ['mmdet.KnowledgeDistillationSingleStageDetector', 'LAD', 'this'])
def test_load_model_rejects_untrusted_types(tmp_path, name):
    model = {'type': 'PENet', 'detector': {'backbone': {'type': name}}}
    checkpoints.write_checkpoint(tmp_path / 'a.pth', {**CONTENT, 'config': {'model': model}})
    with pytest.raises(InputError, match=f"its config names '{name}'"):
        checkpoints.load_model(tmp_path / 'a.pth')


def test_version_2_predicate_transfer_keeps_scores_of_trained_predicates(
    inferencer, sample_images, tmp_path
):
    content = checkpoints.read_checkpoint('owlvit_vrd')
    classifier = content['config']['model']['classifier']
    classifier.update(
        type='RAHPClassifier',
        adapter=dict(type='PromptAdapter'),
        priors=dict(
            relatedness=dict(type='RelatednessPrior'),
            rarity=dict(type='RarityPrior', bonus=classifier.pop('rarity_bonus')),
        ),
        transfer=dict(type='PredicateTransfer', enabled=True),
    )
    torch.save({**content, 'format_version': 2}, tmp_path / 'old.pth')
    scene = inferencer.look(sample_images / 'officer.jpg')
    options = dict(objects='person, hat', predicates='wears, on, sporting', top=20)
    actual = SceneGraphInferencer(tmp_path / 'old.pth').describe(scene, **options)
    assert actual.relations and actual == inferencer.describe(scene, **options)
