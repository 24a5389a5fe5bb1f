"""The command-line arguments that the training and testing scripts share."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmrahp.engine.overrides import add_cfg_options_argument, apply_overrides
from mmrahp.utils.errors import InputError
from mmrahp.utils.imports import add_import_argument


def build_config_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('config', help='a Python config file')
    parser.add_argument(
        '--work-dir', help='the directory of logs and checkpoints; work_dirs/CONFIG by default'
    )
    add_cfg_options_argument(parser, 'train_cfg.max_iters=100')
    add_import_argument(parser)
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm'], default='none')
    return parser


def read_config(path: Path, overrides: Mapping[str, Any]) -> Config:
    """Read the config file at ``path``, and merge the dotted keys of ``overrides`` into it."""
    if not path.is_file():
        raise InputError(f'{path}: no such config file')
    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # A config is the user's own Python, which can fail in any way.
        cause = ' '.join(str(error).split())
        raise InputError(f'{path}: {type(error).__name__}: {cause}') from error
    apply_overrides(cfg, overrides)
    return cfg


def load_config(args: argparse.Namespace) -> Config:
    """The config that the arguments of :func:`build_config_parser` describe."""
    path = Path(args.config)
    cfg = read_config(path, dict(args.cfg_options))
    cfg.launcher = args.launcher
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or str(Path('work_dirs', path.stem))
    return cfg
