"""Convert SGTR's DETR, for Visual Genome or Open Images."""

from collections.abc import Sequence

from mmrahp.engine.converters import command
from mmrahp.utils.errors import exit_on_input_error


def main(argv: Sequence[str] | None = None) -> None:
    command.convert_detector('sgtr', __doc__, 'detr_{dataset}.pth', argv)


if __name__ == '__main__':
    with exit_on_input_error('sgtr_detr.py'):
        main()
