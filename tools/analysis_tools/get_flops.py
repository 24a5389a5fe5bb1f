"""Count a model's parameters, and its FLOPs per image of the config's test set."""

from collections import Counter
from functools import partial
from itertools import islice
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config

from mmrahp.engine.arguments import build_config_parser, load_config
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.tables import format_markdown_table


def build_runner(cfg: Config, checkpoint: str | None) -> Any:
    """A Runner that tests one image at a time, and reads no image features from the cache."""
    from mmrahp.engine.runner import Runner, get_dataset_vocabulary

    if not cfg.get('test_dataloader'):
        raise InputError(f'{cfg.filename}: has no test_dataloader')
    cfg.log_level = 'WARNING'
    cfg.test_dataloader.update(batch_size=1, num_workers=0, persistent_workers=False)
    cfg.model.update({key: False for key in cfg.model if key.startswith('cache_')})
    if checkpoint:
        return Runner.for_testing(cfg, checkpoint)
    cfg.load_from, cfg.resume = None, False
    if cfg.model.get('vocabulary', {}) is None:
        cfg.model.vocabulary = get_dataset_vocabulary(cfg.test_dataloader.dataset)
    return Runner.from_cfg(cfg)


def print_complexity(runner: Any, max_images: int) -> None:
    import torch

    from mmrahp.engine.flops import count_flops

    model = runner.unwrapped_model.eval()
    parameter_count = sum(weight.numel() for weight in model.parameters())
    trainable_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    model.requires_grad_(False)  # The counter would register gradient hooks on parameters.
    totals: Counter[str] = Counter()
    batches = list(islice(runner.test_dataloader, max_images))
    for batch in batches:
        with torch.no_grad():
            model.test_step(batch)  # Encodes the vocabulary's text, which is not a per-image cost.
        totals.update(count_flops(partial(model.test_step, batch)))
    rows = [
        (name, f'{count / len(batches) / 1e9:,.3f}')
        for name, count in [*totals.most_common(), ('total', totals.total())]
    ]
    print(*format_markdown_table(['operator', 'GFLOPs per image'], rows), sep='\n')
    print(f'\nMean over {len(batches)} images. A multiply-add is 2 FLOPs.')
    print(f'Parameters in the module tree: {parameter_count:,} ({trainable_count:,} trainable)')


def main() -> None:
    parser = build_config_parser(__doc__)
    parser.add_argument('checkpoint', nargs='?', help='without it, trained layers are random')
    parser.add_argument(
        '--num-images', type=int, default=5, metavar='N', help='average over N images (default: 5)'
    )
    args = parser.parse_args()
    if args.num_images < 1:
        raise InputError(f'--num-images must be at least 1, not {args.num_images}')
    cfg = load_config(args)
    with TemporaryDirectory() as directory:
        cfg.work_dir = args.work_dir or directory
        print_complexity(build_runner(cfg, args.checkpoint), args.num_images)


if __name__ == '__main__':
    with exit_on_input_error('get_flops.py'):
        main()
