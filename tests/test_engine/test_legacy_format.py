import os
from collections import Counter

import numpy as np
import pytest
import torch

from mmrahp.engine.checkpoint import read_tensor_file
from mmrahp.engine.legacy_format import STORAGE_DTYPES
from mmrahp.utils.errors import InputError


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_read_tensor_file_keeps_every_dtype_and_view(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    weights = {str(dtype): matrix.to(dtype) for dtype in STORAGE_DTYPES.values()}
    weights.update(view=matrix.T[1:, ::2], scalar=torch.tensor(7), empty=torch.zeros(0, 2))
    weights.update(torch.nn.BatchNorm1d(2).state_dict(keep_vars=True))
    module_state = torch.nn.Linear(2, 2).state_dict()
    content = dict(a=weights, b=module_state, milestones=Counter([3]), best=np.float64(0.5))
    actual = read_tensor_file(save_legacy(content, tmp_path / 'a.pth'))
    torch.testing.assert_close([actual['a'], actual['b']], [weights, module_state], rtol=0, atol=0)
    assert actual['milestones'] == {3: 1}


def test_read_tensor_file_rejects_pickled_call_without_running_it(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    with pytest.raises(InputError, match='not a checkpoint of plain tensors'):
        read_tensor_file(save_legacy({'meta': MakesDirectory()}, tmp_path / 'a.pth'))
    assert not (tmp_path / 'ran').exists()


def test_read_tensor_file_rejects_file_truncated_at_any_byte(tmp_path):
    path = save_legacy({'a': torch.ones(3), 'b': torch.ones(2)}, tmp_path / 'a.pth')
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match='a.pth: not a checkpoint, or a truncated one'):
            read_tensor_file(path)
