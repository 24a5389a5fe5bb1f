"""The tune, classify and attention commands, and PhotoClassifier."""

import json
import shutil
from pathlib import Path

import pytest
from mmrahp_hpt import PhotoClassifier
from mmrahp_hpt.cli import main
from PIL import Image, ImageOps

from mmrahp.engine.checkpoint import read_checkpoint, write_checkpoint
from mmrahp.utils.errors import InputError

CUSTOM_COMPONENT = """
from mmrahp.registry import MODELS
from mmrahp_hpt.models import CoOp


@MODELS.register_module()
class UniformCoOp(CoOp):
    def logits(self, images):
        return 0 * super().logits(images)
"""


@pytest.fixture
def run_tune(tmp_path):
    def run_command(*options):
        out = tmp_path / 'tuned.pth'
        arguments = ['tune', tmp_path / 'images', '--out', out, '--work-dir', tmp_path / 'work']
        assert main([str(argument) for argument in (*arguments, *options)]) == 0
        return out

    return run_command


@pytest.fixture
def pet_dataset(tiny_backbone, tmp_path, write_images, write_language):
    """Two classes of images, and language data for them and one more."""
    for name in ('cat', 'sea_lion'):
        write_images(tmp_path / 'images' / name, 3)
    write_language(tmp_path / 'language', 'classes', ['cat', 'sea lion', '$x^$'])
    return tmp_path / 'images/cat/0.jpg', tmp_path / 'language'


def test_tune_with_swapped_names_overrides_pretrained_clip(
    sample_images, tmp_path, run_tune, capsys
):
    for source, name in {'cat': 'coffee', 'coffee': 'cat'}.items():
        (tmp_path / 'images' / name).mkdir(parents=True)
        with Image.open(sample_images / f'{source}.jpg') as image:
            for margin in range(10):
                ImageOps.crop(image, 5 * margin + 5).save(tmp_path / f'images/{name}/{margin}.jpg')
    backbone = 'model.backbone.name=ViT-B-32-quickgelu'
    out = run_tune('--shots', 2, '--epochs', 16, '--cfg-options', backbone)
    assert '4 test images: tuned 100.0%, zero-shot 0.0%' in capsys.readouterr().out
    assert out.stat().st_size < 1_250_000
    assert PhotoClassifier(out)(sample_images / 'cat.jpg').label == 'coffee'


def test_classify_with_broken_images_batches_the_others_in_order(
    tiny_backbone, tmp_path, write_images, monkeypatch, capsys
):
    checkpoint = Path(__file__).parent / 'data/hpt_v1.pth'
    paths, classifier = write_images(tmp_path, 7), PhotoClassifier(checkpoint)
    for index in (1, 6):
        paths[index].write_text('not an image')
    expected = {str(path): classifier(path).scores for path in [paths[0], *paths[2:6]]}
    batch_sizes, classify = [], PhotoClassifier._classify
    monkeypatch.setattr('mmrahp_hpt.classifier.BATCH_SIZE', 3)
    monkeypatch.setattr(
        PhotoClassifier, '_classify', lambda c, x: batch_sizes.append(len(x)) or classify(c, x)
    )
    assert main(['classify', str(checkpoint), *map(str, paths)]) == 1
    output, errors = capsys.readouterr()
    actual = [(line['image'], line['scores']) for line in map(json.loads, output.splitlines())]
    assert actual == [(path, pytest.approx(scores, abs=1e-3)) for path, scores in expected.items()]
    assert batch_sizes == [2, 3] and '1.jpg' in errors and '6.jpg' in errors


def test_classifier_with_new_names_uses_stored_language(pet_dataset, run_tune):
    image_path, language = pet_dataset
    out = run_tune('--epochs', 1, '--language', language)
    expected = PhotoClassifier(out, 'Cat,$x^$', language)(image_path)
    shutil.rmtree(language)
    classifier = PhotoClassifier(out, ['Cat', '$x^$'])
    assert classifier(image_path) == expected
    assert sum(expected.scores.values()) == pytest.approx(1)
    assert expected.scores[expected.label] == expected.score == max(expected.scores.values())
    for prediction in classifier([Image.open(image_path), str(image_path)]):
        assert prediction.scores == pytest.approx(expected.scores, abs=1e-5)
    with pytest.warns(UserWarning, match="has none for 'cow'"):
        classifier.set_classes('cat,cow')
    assert classifier(image_path).scores.keys() == {'cat', 'cow'}


@pytest.mark.parametrize('method', ['coop', 'cocoop', 'maple'])
def test_classify_with_unreadable_image_reports_it_and_continues(
    pet_dataset, run_tune, capsys, method
):
    image_path, _ = pet_dataset
    out = run_tune('--epochs', 1, '--method', method)
    image_path.write_text('not an image')
    capsys.readouterr()
    assert (
        main(['classify', str(out), str(image_path.parent), '--classes', 'a,b,c', '--top', '2'])
        == 1
    )
    printed = capsys.readouterr()
    assert '0.jpg: not a' in printed.err
    lines = [json.loads(command_line) for command_line in printed.out.splitlines()]
    assert [command_line['image'][-5:] for command_line in lines] == ['1.jpg', '2.jpg']
    expected = PhotoClassifier(out, 'a,b,c')(lines[0]['image'])
    assert lines[0]['label'] == expected.label and len(lines[0]['scores']) == 2


def test_classify_with_custom_component_needs_import(
    pet_dataset, run_tune, tmp_path, monkeypatch, capsys
):
    checkpoint = read_checkpoint(out := run_tune('--epochs', 1, '--method', 'coop'))
    checkpoint['config']['model']['type'] = 'UniformCoOp'
    write_checkpoint(out, checkpoint)
    (tmp_path / 'uniform_coop.py').write_text(CUSTOM_COMPONENT)
    monkeypatch.syspath_prepend(tmp_path)
    arguments = ['classify', str(out), str(pet_dataset[0])]
    with pytest.raises(SystemExit, match='2'):
        main(arguments)
    assert 'UniformCoOp' in capsys.readouterr().err
    assert main([*arguments, '--import', 'uniform_coop']) == 0
    assert json.loads(capsys.readouterr().out)['scores'] == {'cat': 0.5, 'sea lion': 0.5}


def test_tune_with_truncated_image_exits_before_training(pet_dataset, run_tune, tmp_path, capsys):
    image_path, _ = pet_dataset
    image_path.write_bytes(image_path.read_bytes()[:-100])
    with pytest.raises(SystemExit):
        run_tune()
    assert 'cat/0.jpg' in capsys.readouterr().err and not (tmp_path / 'work').exists()


@pytest.mark.parametrize(
    ('command', 'filename'),
    [
        ('tune .', 'out.pth'),
        ('attention a.pth --classes cat --language .', 'out.png'),
        ('base-to-new', 'out.json'),
        ('cross-dataset', 'out.json'),
        ('domain-generalization', 'out.json'),
    ],
)
def test_command_with_unrecorded_output_exits_without_writing(
    tmp_path, monkeypatch, capsys, command, filename
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / filename).write_text('user data')
    with pytest.raises(SystemExit, match='2'):
        main([*command.split(), '--out', filename])
    assert 'add --overwrite' in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ['user data']


def test_classifier_with_scene_graph_checkpoint_raises(tmp_path):
    write_checkpoint(tmp_path / 'other.pth', dict(config={}, vocabulary=None, state_dict={}))
    with pytest.raises(InputError, match='not a checkpoint of a prompt-tuned classifier'):
        PhotoClassifier(tmp_path / 'other.pth')


def test_attention_with_math_characters_draws_literal_text(pet_dataset, run_tune, tmp_path, capsys):
    out, figure_path = run_tune('--epochs', 1), tmp_path / 'attention.svg'
    capsys.readouterr()
    options = [
        '--classes',
        'cat,$x^$',
        '--language',
        str(pet_dataset[1]),
        '--titles',
        'HPT',
        '--top',
        '2',
    ]
    figure_path.write_text('user data')
    assert main(['attention', str(out), *options, '--out', str(figure_path), '--overwrite']) == 0
    (first, high), (_, low) = json.loads(capsys.readouterr().out)['HPT']['$x^$'].items()
    assert 1 > high >= low > 0
    assert first in figure_path.read_text() and '$x^$ (HPT)' in figure_path.read_text()
