"""Tuning on a directory of class subdirectories, and exporting the checkpoint."""

from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from tqdm import tqdm

from mmrahp.engine.checkpoint import read_checkpoint, write_checkpoint
from mmrahp.structures.photos import decode_image
from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import OutputGuard

from ..language.knowledge import Language
from .experiment import Experiment

MAX_REPORTED_ERRORS = 5


def configure_custom_datasets(cfg: Config, root: str, template: str, language: str | None) -> None:
    """Replace the datasets of ``cfg`` with ``root``, keeping ``split``, ``view`` and ``shots``."""
    if cfg.train_dataloader is None:
        raise InputError(f'the method {Path(cfg.filename).stem} has no parameters to tune')
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        options = {key: loader.dataset.get(key) for key in ('split', 'view', 'shots')}
        loader.dataset = dict(
            type='ClassFolders', root=root, template=template, language=language, **options
        )


def tune_classifier(
    experiment: Experiment, seed: int, output_path: Path, guard: OutputGuard
) -> dict[str, Any]:
    """Train, write the checkpoint to ``output_path``, and return its test metrics."""
    experiment.validate_datasets([{}], [{}])
    train_set = experiment.build_dataset('train', dict(seed=seed))
    samples = train_set.samples + experiment.build_dataset('test', {}).samples
    _validate_images([path for path, _ in samples])
    run = experiment.train({}, seed)
    if is_main_process():
        checkpoint = read_checkpoint(run.checkpoint)
        if language_path := train_set.classes.language:
            language = Language.read(language_path)
            checkpoint['classes']['language'] = [language.descriptions, language.structures]
        # The training config is omitted because it holds local paths.
        checkpoint['config'] = dict(model=checkpoint['config']['model'])
        keys = ('config', 'vocabulary', 'state_dict', 'classes')
        with guard.track(output_path):
            write_checkpoint(output_path, {key: checkpoint[key] for key in keys})
    return experiment.test(run, {})


def _validate_images(paths: list[Path]) -> None:
    """Raise one error for all images that cannot be decoded."""
    errors = []
    for path in tqdm(paths, desc='check images', unit='image', delay=2):
        try:
            decode_image(path, min_side=1)
        except InputError as error:
            errors.append(str(error))
    if errors:
        details = '; '.join(errors[:MAX_REPORTED_ERRORS])
        raise InputError(f'remove or replace the {len(errors)} unreadable images: {details}')
