"""Convert the Faster R-CNN of Scene-Graph-Benchmark (Tang et al.) for PE-NET."""

from collections.abc import Sequence

from mmrahp.engine.converters import command
from mmrahp.utils.errors import exit_on_input_error


def main(argv: Sequence[str] | None = None) -> None:
    command.convert_detector('tang', __doc__, 'faster_rcnn_vg.pth', argv)


if __name__ == '__main__':
    with exit_on_input_error('tang_faster_rcnn.py'):
        main()
