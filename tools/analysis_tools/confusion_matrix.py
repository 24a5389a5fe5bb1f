"""Compute the predicate confusion matrix of predictions on a config's test set."""

import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mmrahp.datasets.formats.graphs import read_located_graphs
from mmrahp.engine.arguments import build_config_parser, load_config
from mmrahp.evaluation.confusion import UNMATCHED_LABEL, match_predicates, save_confusion_plot
from mmrahp.evaluation.files import convert_prediction
from mmrahp.evaluation.matching import RECALL_KS
from mmrahp.evaluation.pairing import ImageIndex
from mmrahp.structures.annotation import Annotation, NameIds
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument


def count_confusions(dataset: Any, path: Path, k: int) -> tuple[np.ndarray, list[str]]:
    """Counts [P, P + 1], and the P predicates: the dataset's, then any others in ``path``."""
    vocabulary = Vocabulary.from_dict(dataset.metainfo['vocabulary'])
    objects, predicates = NameIds(vocabulary.objects), NameIds(vocabulary.predicates)
    ground_truths = [
        Annotation(info['img_path'], (0, 0), info['ori_bboxes'], info['labels'], info['relations'])
        for info in map(dataset.get_data_info, range(len(dataset)))
    ]
    image_index = ImageIndex([image.image for image in ground_truths])
    pred_ids = [np.full(len(image.relations), -1) for image in ground_truths]
    depths: dict[int, float] = {}
    for location, graph in read_located_graphs(path, predictions=True):
        try:
            if (match := image_index.find_image(graph.image or '')) is None:
                continue
            index, depth = match
            if depths.get(index) == depth:
                raise InputError(f'a second prediction for {ground_truths[index].image}')
            if depths.get(index, 0) < depth:
                prediction, constrained = convert_prediction(graph, objects, predicates)
                pred_ids[index] = match_predicates(
                    ground_truths[index], constrained or prediction, k
                )
                depths[index] = depth
        except InputError as error:
            raise InputError(f'{path}, {location}: {error}') from None
    if not depths:
        raise InputError(f'{path}: no prediction matches an image of the test set')
    if missing_count := len(ground_truths) - len(depths):
        print(f'{path}: {missing_count} images have no prediction', file=sys.stderr)
    counts = np.zeros((len(predicates.names), len(predicates.names) + 1), np.int64)
    for ground_truth, ids in zip(ground_truths, pred_ids):
        np.add.at(counts, (ground_truth.relations[:, 2], ids), 1)  # -1 is the last column.
    if not counts.any():
        raise InputError('the test set contains no relation')
    return counts, predicates.names


def main() -> None:
    parser = build_config_parser(__doc__)
    parser.add_argument('predictions', type=Path, help='as written by test.py --predictions')
    parser.add_argument('output_dir', type=Path, help='gets confusion_matrix.png and .csv')
    parser.add_argument('--k', type=int, choices=RECALL_KS, default=50, help='the K of R@K')
    parser.add_argument(
        '--max-predicates',
        type=int,
        default=25,
        metavar='N',
        help='plot the N most frequent predicates (default: 25); the CSV file has all',
    )
    add_overwrite_argument(parser)
    args = parser.parse_args()
    if args.max_predicates < 1:
        raise InputError(f'--max-predicates must be at least 1, not {args.max_predicates}')
    cfg = load_config(args)
    guard = OutputGuard(args.overwrite, inputs=[args.config, args.predictions])
    guard.check_directory(args.output_dir)
    csv_path, plot_path = (args.output_dir / f'confusion_matrix.{s}' for s in ('csv', 'png'))
    guard.check(csv_path)
    guard.check(plot_path)

    # Imported late, so that an argument error does not wait for torch.
    from mmrahp.engine.dataset_builder import build_scene_graph_dataset

    dataset = build_scene_graph_dataset(cfg, 'test')
    counts, predicates = count_confusions(dataset, args.predictions, args.k)
    with guard.open(csv_path) as file:
        writer = csv.writer(file, lineterminator='\n')
        writer.writerow(['ground truth', *predicates, UNMATCHED_LABEL])
        writer.writerows([name, *row] for name, row in zip(predicates, counts.tolist()))
    with guard.open(plot_path, 'wb') as file:
        save_confusion_plot(counts, predicates, args.max_predicates, file, 'png')
    print(csv_path, plot_path, sep='\n')


if __name__ == '__main__':
    with exit_on_input_error('confusion_matrix.py'):
        main()
