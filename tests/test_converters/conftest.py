import pytest
import torch

from tests.test_converters import releases
from tools.model_converters import tang_faster_rcnn


@pytest.fixture(scope='session')
def tang_checkpoint(tmp_path_factory):
    """A converted tiny detector, from a file as DDP and PyTorch 1.4 wrote it."""
    directory = tmp_path_factory.mktemp('tang')
    weights = {f'module.{key}': weight for key, weight in releases.build_tang_weights().items()}
    content = dict(model=weights, scheduler=dict(milestones=(30_000, 45_000)), iteration=50_000)
    torch.save(content, directory / 'model_final.pth', _use_new_zipfile_serialization=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        tang_faster_rcnn.main(['model_final.pth', *releases.format_options(releases.TANG_OPTIONS)])
    return directory / 'work_dirs/pretrained/faster_rcnn_vg.pth'
