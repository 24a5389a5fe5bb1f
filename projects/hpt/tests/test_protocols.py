import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmrahp_hpt.cli import main
from mmrahp_hpt.engine import EpochSeedHook, Top1Accuracy, WarmupCosineLR
from mmrahp_hpt.protocols.base_to_new import summarize_dataset
from mmrahp_hpt.settings import configs_dir

from mmrahp.engine.checkpoint import read_checkpoint
from mmrahp.engine.runner import Runner

BASE_TO_NEW = 'base-to-new --dataset imagenet --seeds 1 --shots 2'


@pytest.fixture
def run_protocol(tiny_backbone, imagenet_layouts, tmp_path, capsys):
    """Runs a command on the generated data, and returns its report and its table."""

    def run_command(command_line, work_dir='work'):
        out = tmp_path / 'report.json'
        assert (
            main([*command_line.split(), '--work-dir', str(tmp_path / work_dir), '--out', str(out)])
            == 0
        )
        return json.loads(out.read_text()), capsys.readouterr().out

    return run_command


@pytest.mark.parametrize(
    ('rate', 'epochs', 'expected'),
    [(0.001, 3, [1e-5, 0.001, 0.00075]), (0.0025, 10, [1e-5, 0.0025, 0.002439, 0.000239])],
)
def test_schedule_after_warmup_follows_cosine(rate, epochs, expected):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=rate)
    schedule, rates = WarmupCosineLR(optimizer, end=epochs), []
    for _ in range(epochs):
        rates.append(optimizer.param_groups[0]['lr'])
        optimizer.step()
        schedule.step()
    assert rates[:3] + rates[9:] == pytest.approx(expected, abs=1e-6)


def test_accuracy_with_known_labels_gives_percentages():
    metric = Top1Accuracy()
    predictions = [dict(label=label, zero_shot_label=0) for label in (0, 1, 2, 2)]
    metric.process(dict(labels=torch.arange(4)), predictions)
    assert metric.evaluate(4) == dict(accuracy=75, zero_shot=25)


def test_summary_with_two_seeds_computes_hm_from_means():
    def build_metrics(base, new):
        return {
            subset: dict(accuracy=accuracy, zero_shot=50, images=9)
            for subset, accuracy in dict(base=base, new=new).items()
        }

    result = summarize_dataset([build_metrics(90, 0), build_metrics(70, 40)])
    assert (result['base'], result['new'], result['hm']) == pytest.approx((80, 20, 32))
    assert result['std']['base'] == pytest.approx(200**0.5)
    assert [scores['hm'] for scores in result['by_seed']] == pytest.approx([0, 560 / 11])


def test_base_to_new_when_repeated_skips_only_unchanged_runs(
    run_protocol, imagenet_layouts, monkeypatch
):
    command_line = f'{BASE_TO_NEW} --epochs 1 --seeds 1,2'
    report, table = run_protocol(command_line)
    result = report['datasets']['imagenet']
    assert (report['shots'], report['seeds'], report['epochs']) == (2, [1, 2], 1)
    assert result['test_images'] == dict(base=6, new=5)
    assert report['base'] == pytest.approx(sum(seed['base'] for seed in result['by_seed']) / 2)
    assert table.startswith('base-to-new, hpt') and 'shots: 2; epochs: 1; seeds: 1, 2' in table
    assert f'{report["new"]:.2f} ± {result["std"]["new"]:.2f}' in table

    monkeypatch.setattr(Runner, 'from_cfg', lambda cfg: sys.exit('unexpected run'))
    assert run_protocol(command_line) == (report, table)
    for change in ('--epochs 2', '--shots 1', '--cfg-options optim_wrapper.optimizer.lr=0.1'):
        with pytest.raises(SystemExit, match='unexpected run'):
            run_protocol(f'{command_line} {change}')
    language = imagenet_layouts[0] / 'gpt_data/description/ImageNet.json'
    language.write_text(language.read_text().replace('view', 'side'))
    with pytest.raises(SystemExit, match='unexpected run'):
        run_protocol(command_line)


def test_training_after_interruption_gives_identical_weights(run_protocol, tmp_path, monkeypatch):
    command_line, started = f'{BASE_TO_NEW} --epochs 4', []
    run_protocol(command_line, 'uninterrupted')
    seed_epoch = EpochSeedHook.before_train_epoch

    def interrupt_once(hook, runner):
        started.append(runner.epoch)
        if started == [0, 1, 2]:
            raise KeyboardInterrupt
        seed_epoch(hook, runner)

    monkeypatch.setattr(EpochSeedHook, 'before_train_epoch', interrupt_once)
    with pytest.raises(SystemExit):
        run_protocol(command_line, 'interrupted')
    run_protocol(command_line, 'interrupted')
    assert started == [0, 1, 2, 2, 3]
    uninterrupted, resumed = (
        read_checkpoint(next(tmp_path.glob(f'{work_dir}/*/epoch_4.pth')))['state_dict']
        for work_dir in ('uninterrupted', 'interrupted')
    )
    assert uninterrupted['text_encoder.lambda_e2e'].any()
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)


def test_transfer_protocols_with_same_source_share_one_run(run_protocol, tmp_path):
    report, table = run_protocol('domain-generalization --seeds 1')
    images = {name: result['test_images'] for name, result in report['datasets'].items()}
    assert images == dict(
        imagenet=11, imagenetv2=11, imagenet_sketch=11, imagenet_a=6, imagenet_r=2
    )
    accuracies = [result['accuracy'] for result in report['datasets'].values()]
    assert report['average'] == pytest.approx(sum(accuracies[1:]) / 4)
    assert report['epochs'] == 3 and 'imagenet (source)' in table
    report, _ = run_protocol('cross-dataset --seeds 1 --targets imagenet_r')
    assert report['average'] == accuracies[-1]
    assert len(list((tmp_path / 'work').iterdir())) == 1


def test_base_to_new_with_clip_needs_no_training_or_language(run_protocol, imagenet_layouts):
    (imagenet_layouts[0] / 'gpt_data/description/ImageNet.json').unlink()
    report, table = run_protocol('base-to-new --dataset imagenet --method clip')
    assert report['hm'] == report['datasets']['imagenet']['zero_shot']['hm']
    assert report['seeds'] == [] and 'no training' in table


@pytest.mark.parametrize(
    ('command_line', 'cause'),
    [
        (BASE_TO_NEW, "no language data for 1 of the classes, such as 'tabby cat'"),
        (f'{BASE_TO_NEW} --method htp', 'neither a config file nor one of clip, cocoop'),
        (f'{BASE_TO_NEW} --cfg-options max_epochs=1', 'no such setting'),
        (f'{BASE_TO_NEW} --cfg-options model.backbone.name=RN50', 'cannot take prompts'),
        (f'{BASE_TO_NEW} --seeds 1,two', 'not an integer'),
        ('cross-dataset --method coop', 'caltech-101: no such directory'),
        ('base-to-new --dataset flowers', 'not one of .*oxford_flowers'),
    ],
)
def test_protocol_with_invalid_input_exits_before_training(
    run_protocol, imagenet_layouts, write_language, tmp_path, capsys, command_line, cause
):
    root, names = imagenet_layouts
    write_language(root / 'gpt_data', 'ImageNet', names[:-1])
    with pytest.raises(SystemExit, match='2'):
        run_protocol(command_line)
    assert re.search(cause, capsys.readouterr().err)
    assert not (tmp_path / 'work').exists()


@pytest.fixture
def run_two_ranks(imagenet_layouts, tmp_path):
    """Runs a script under torchrun with the tiny backbone, and returns its standard output."""
    (tmp_path / 'patch_backbone.py').write_text(
        'from mmrahp_hpt.models import base\n'
        'from tiny_backbone import get_tiny_backbone\n'
        'base.get_backbone = get_tiny_backbone\n'
    )

    def run_script(script, *arguments):
        command = [sys.executable, '-m', 'torch.distributed.run', '--nproc-per-node=2']
        command += ['--standalone', '--local-addr=127.0.0.1', configs_dir().parents[2] / script]
        command += [*arguments, '--work-dir', tmp_path / 'work', '--import', 'tiny_backbone']
        command += ['--import', tmp_path / 'patch_backbone.py']
        process = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_script


def test_train_script_on_two_ranks_counts_each_image_once(run_two_ranks, tmp_path):
    overrides = ['train_cfg.max_epochs=2', 'val_dataloader.dataset.subset=new']
    config = configs_dir() / 'imagenet/hpt.py'
    output = run_two_ranks(
        'tools/train.py', config, '--launcher=pytorch', '--cfg-options', *overrides
    )
    # The sampler pads the five images to six, which would give multiples of 16.7.
    scores = list(
        map(float, re.search(r'accuracy: ([\d.]+) +zero_shot: ([\d.]+)', output).groups())
    )
    assert any(scores) and all(score % 20 == 0 for score in scores)
    state_dict = read_checkpoint(tmp_path / 'work/epoch_2.pth')['state_dict']
    assert state_dict['text_encoder.lambda_e2a'].any()


def test_base_to_new_on_two_ranks_prints_one_report(run_two_ranks, run_protocol):
    arguments = [*BASE_TO_NEW.split()[1:], '--epochs', '1', '--out', '-']
    report = json.loads(run_two_ranks('projects/hpt/tools/base_to_new.py', *arguments))
    expected, _ = run_protocol('base-to-new --dataset imagenet --method clip')
    for key in ('zero_shot', 'test_images'):
        assert report['datasets']['imagenet'][key] == expected['datasets']['imagenet'][key]


def test_cli_on_import_loads_neither_torch_nor_mmengine():
    code = (
        'import sys, mmrahp_hpt.cli; sys.exit("torch" in sys.modules or "mmengine" in sys.modules)'
    )
    assert subprocess.run([sys.executable, '-c', code]).returncode == 0
