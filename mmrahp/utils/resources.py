"""Data files that are installed with the package."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent


def configs_dir() -> Path:
    """The config directory: inside an installed package, beside it in a checkout."""
    installed = PACKAGE_DIRECTORY / 'configs'
    return installed if installed.is_dir() else PACKAGE_DIRECTORY.parent / 'configs'


def list_builtin_models() -> dict[str, Path]:
    """The paths of the builtin checkpoints, by model name."""
    return {
        path.stem: path for path in sorted((PACKAGE_DIRECTORY / 'weights').glob('*.safetensors'))
    }
