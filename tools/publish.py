"""Reduce a training checkpoint to its weights, config and vocabulary."""

import argparse
from pathlib import Path

from mmrahp.apis.model_names import get_checkpoint_path
from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.imports import add_import_argument
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('checkpoint', type=Path)
    parser.add_argument('out', type=Path, help='a .safetensors or .pth file')
    add_import_argument(parser)
    add_overwrite_argument(parser)
    args = parser.parse_args()
    guard = OutputGuard(args.overwrite, [get_checkpoint_path(str(args.checkpoint))])
    guard.check(args.out, ['.safetensors', '.pth', '.pt'])

    from mmrahp.engine.checkpoint import read_checkpoint, write_checkpoint

    checkpoint = read_checkpoint(args.checkpoint)
    # The other config keys are specific to the training run, and may hold local paths.
    cfg = checkpoint['config']
    pipeline = (cfg.get('test_dataloader') or {}).get('dataset', {}).get('pipeline', [])
    cfg = {key: cfg[key] for key in ('model', 'pretrained_names') if key in cfg}
    cfg['test_dataloader'] = dict(dataset=dict(pipeline=pipeline))
    content = {key: checkpoint.get(key) for key in ('vocabulary', 'state_dict', 'published')}
    with guard.track(args.out):
        write_checkpoint(args.out, dict(content, config=cfg))


if __name__ == '__main__':
    with exit_on_input_error('publish.py'):
        main()
