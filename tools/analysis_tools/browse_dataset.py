"""Draw the samples of a config's dataset as its pipeline outputs them."""

from pathlib import Path

from mmrahp.engine.arguments import build_config_parser, load_config
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.extras import require_extra
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument


def main() -> None:
    parser = build_config_parser(__doc__)
    parser.add_argument('--output-dir', required=True, type=Path, metavar='DIRECTORY')
    parser.add_argument('--split', choices=['train', 'val', 'test'], default='train')
    parser.add_argument(
        '--max-images',
        type=int,
        default=20,
        metavar='N',
        help='evenly spaced over the dataset (default: 20)',
    )
    parser.add_argument('--seed', type=int, default=0, help='the seed of the augmentation')
    add_overwrite_argument(parser)
    args = parser.parse_args()
    if args.max_images < 1 or not 0 <= args.seed < 2**32:
        raise InputError('--max-images must be at least 1, and --seed in the range [0, 2**32)')
    cfg = load_config(args)
    guard = OutputGuard(args.overwrite)
    guard.check_directory(args.output_dir)

    # Imported late, so that an argument error does not wait for torch.
    import numpy as np
    import torch

    from mmrahp.engine.dataset_builder import build_scene_graph_dataset
    from mmrahp.registry import VISUALIZERS

    dataset = build_scene_graph_dataset(cfg, args.split)
    visualizer_cfg = dict(type='SceneGraphVisualizer', name='visualizer')
    visualizer_cfg.update(cfg.get('visualizer') or {})
    with require_extra('train'):
        visualizer = VISUALIZERS.build({**visualizer_cfg, 'vis_backends': None})
    visualizer.dataset_meta = dataset.metainfo
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    image_count = min(args.max_images, len(dataset))
    for index in (i * len(dataset) // image_count for i in range(image_count)):
        item = dataset[index]
        inputs, sample = item['inputs'], item['data_samples']
        path = args.output_dir / f'{index:06d}_{Path(sample.img_path).stem}.jpg'
        image = None if inputs is None else inputs.permute(1, 2, 0).numpy()
        visualizer.add_datasample(path.stem, image, sample, out_file=str(path), guard=guard)
        print(path)


if __name__ == '__main__':
    with exit_on_input_error('browse_dataset.py'):
        main()
