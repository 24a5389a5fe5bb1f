"""Convert a checkpoint of OvSGTR's reference implementation, on Swin-T or Swin-B."""

from collections.abc import Sequence

from mmrahp.engine.converters import command
from mmrahp.utils.errors import exit_on_input_error

DEFAULT_NAME = '{stem}.pth'


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.build_parser(__doc__, DEFAULT_NAME)
    parser.add_argument(
        '--mode',
        choices=command.OVSGTR_MODES,
        help='the training mode (sgg_mode), if the checkpoint does not store it',
    )
    args = parser.parse_args(argv)
    command.run_conversion('ovsgtr', args, DEFAULT_NAME, mode=args.mode)


if __name__ == '__main__':
    with exit_on_input_error('ovsgtr.py'):
        main()
