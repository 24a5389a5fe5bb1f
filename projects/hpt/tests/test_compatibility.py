"""Files of version 0.1 (commit 512c8f7), which produced all expected values. Never update them."""

import json
from pathlib import Path

import numpy as np
import pytest
from mmrahp_hpt import PhotoClassifier
from mmrahp_hpt.cli import main

DATA_DIRECTORY = Path(__file__).parent / 'data'


@pytest.mark.parametrize(
    ('method', 'expected'),
    [('hpt', 0.131696), ('coop', 0.664088), ('cocoop', 0.362423), ('maple', 0.557334)],
)
def test_classifier_with_version_1_checkpoint_gives_stored_scores(tiny_backbone, method, expected):
    image = (np.arange(224 * 224 * 3).reshape(224, 224, 3) % 251).astype(np.uint8)
    scores = PhotoClassifier(DATA_DIRECTORY / f'{method}_v1.pth')(image).scores
    assert scores == pytest.approx({'cat': expected, 'sea lion': 1 - expected}, abs=1e-4)


def test_tune_with_version_1_work_directory_skips_the_run(
    tiny_backbone, tmp_path, monkeypatch, write_images, write_language, capsys
):
    monkeypatch.chdir(tmp_path)
    # The hashes cover the absolute path and the size of each image. A BMP's size is fixed.
    monkeypatch.setattr(Path, 'absolute', lambda path: path)
    for name in ('cat', 'sea_lion'):
        write_images(tmp_path / 'images' / name, 3, '.bmp')
    write_language(tmp_path / 'language', 'classes', ['cat', 'sea lion'])
    run_directory = tmp_path / 'work/hpt_seed1_92c7b566'
    run_directory.mkdir(parents=True)
    (DATA_DIRECTORY / 'hpt_v1.pth').copy(run_directory / 'epoch_2.pth')
    metrics = dict(format_version=1, images=2, accuracy=12.5, zero_shot=50)
    (run_directory / 'test_e28eca50.json').write_text(json.dumps(metrics))
    command = 'tune images --out tuned.pth --epochs 2 --work-dir work --language language'
    assert main(command.split()) == 0
    assert 'tuned 12.5%' in capsys.readouterr().out
    assert len(list((tmp_path / 'work').rglob('*'))) == 3
