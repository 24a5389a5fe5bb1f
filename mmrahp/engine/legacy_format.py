"""Reading the file format of PyTorch before 1.6, which ``weights_only=True`` rejects.

Such a file is five pickles (magic number, version, platform, content, storage keys), then each
storage's element count and bytes.
"""

import pickle
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

MAGIC_PICKLE = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
STORAGE_DTYPES = {
    'torch.FloatStorage': torch.float32,
    'torch.HalfStorage': torch.float16,
    'torch.BFloat16Storage': torch.bfloat16,
    'torch.DoubleStorage': torch.float64,
    'torch.LongStorage': torch.int64,
    'torch.IntStorage': torch.int32,
    'torch.ShortStorage': torch.int16,
    'torch.CharStorage': torch.int8,
    'torch.ByteStorage': torch.uint8,
    'torch.BoolStorage': torch.bool,
}


class ForbiddenGlobalError(pickle.UnpicklingError):
    """A pickle names a class or function that is not on the allowlist."""


def is_legacy_file(path: str | Path) -> bool:
    with open(path, 'rb') as file:
        return file.read(len(MAGIC_PICKLE)) == MAGIC_PICKLE


def read_legacy_file(path: str | Path, extra_globals: Mapping[str, Any]) -> Any:
    """The content of the file, on the CPU. It imports and calls nothing that the file names.

    Args:
        extra_globals: What to use for each further dotted name that the file may hold.

    Raises:
        ForbiddenGlobalError: The file names any other global.
    """
    storages: dict[str, Tensor] = {}
    with open(path, 'rb') as file:
        try:
            _, _, _, content, keys = (
                _TensorUnpickler(file, Path(path).stat().st_size, storages, extra_globals).load()
                for _ in range(5)
            )
        except pickle.UnpicklingError as error:
            # To a caller, an UnpicklingError means a forbidden global, as from `torch.load`.
            if isinstance(error, ForbiddenGlobalError):
                raise
            raise EOFError('a pickle is truncated or corrupt') from error
        if sorted(keys) != sorted(storages):
            raise ValueError('the list of storages differs from those that the content uses')
        # The tensors in `content` are views of these storages.
        for storage in map(storages.__getitem__, keys):
            element_count = int.from_bytes(file.read(8), 'little')
            byte_count = file.readinto(storage.view(torch.uint8).numpy().data)
            if (element_count, byte_count) != (storage.numel(), storage.nbytes):
                raise EOFError('a storage is truncated')
    return content


class _TensorUnpickler(pickle.Unpickler):
    def __init__(
        self,
        file: IO[bytes],
        file_size: int,
        storages: dict[str, Tensor],
        extra_globals: Mapping[str, Any],
    ) -> None:
        super().__init__(file, encoding='utf-8')
        self.remaining_bytes, self.storages = file_size, storages
        self.allowed_globals = {
            **extra_globals,
            **STORAGE_DTYPES,
            'collections.OrderedDict': OrderedDict,
            'collections.Counter': Counter,
            'torch._utils._rebuild_parameter': lambda tensor, *_: tensor,
            'torch._utils._rebuild_tensor_v2': lambda storage, offset, size, stride, *_: (
                torch.as_strided(storage, size, stride, offset)
            ),
        }

    def find_class(self, module: str, name: str) -> Any:
        if (value := self.allowed_globals.get(f'{module}.{name}')) is None:
            raise ForbiddenGlobalError(f'{module}.{name}')
        return value

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _device, element_count, view = identifier
        if view is not None:
            raise ValueError('storage views, from before PyTorch 0.4, are not supported')
        if key not in self.storages:
            self.remaining_bytes -= element_count * dtype.itemsize
            if self.remaining_bytes < 0:
                raise EOFError('the storages are larger than the file')
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key]
