"""Print a config with its bases and overrides merged."""

from mmrahp.engine.arguments import build_config_parser, load_config
from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.files import STANDARD_OUTPUT
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument


def main() -> None:
    parser = build_config_parser(__doc__)
    parser.add_argument(
        '--out', default=STANDARD_OUTPUT, metavar='FILE', help='write it to this Python file'
    )
    add_overwrite_argument(parser)
    args = parser.parse_args()
    guard = OutputGuard(args.overwrite, inputs=[args.config])
    guard.check(args.out, ['.py'])
    text = load_config(args).pretty_text
    with guard.open(args.out) as file:
        file.write(text)


if __name__ == '__main__':
    with exit_on_input_error('print_config.py'):
        main()
