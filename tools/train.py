"""Train a config."""

from mmrahp.engine.arguments import build_config_parser, load_config
from mmrahp.utils.errors import exit_on_input_error


def main() -> None:
    parser = build_config_parser(__doc__)
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument(
        '--resume',
        nargs='?',
        const=True,
        metavar='CHECKPOINT',
        help='continue from this checkpoint, or from the latest in the work directory',
    )
    args = parser.parse_args()
    cfg = load_config(args)
    cfg.resume = args.resume or cfg.get('resume', False)

    # Imported late, so that an invalid argument is reported before torch loads.
    from mmrahp.engine.amp import enable_amp
    from mmrahp.engine.launch import leave_process_group
    from mmrahp.engine.runner import Runner

    if args.amp:
        enable_amp(cfg.optim_wrapper)
    Runner.for_training(cfg).train()
    leave_process_group()


if __name__ == '__main__':
    with exit_on_input_error('train.py'):
        main()
