"""Print a model's results, as `mmrahp predict` and `mmrahp evaluate` give them.

With a checkpoint alone: its summary table on V-COCO, VSR and VRD. With a config: its recall table
on that config's test set. Image features go through the feature cache.
"""

import argparse
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from result_tables import recall
from result_tables.summary import SUMMARY_HEADER, SummaryTable

from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.files import get_data_dir
from mmrahp.utils.tables import format_markdown_table

ROWS = {
    'vcoco': SummaryTable.iterate_vcoco_rows,
    'shuffled': SummaryTable.iterate_shuffled_rows,
    'vsr': SummaryTable.iterate_vsr_rows,
    'predcls': SummaryTable.iterate_predcls_rows,
    'reworded': SummaryTable.iterate_reworded_rows,
    'sgdet': SummaryTable.iterate_sgdet_rows,
    'pixels': SummaryTable.iterate_pixels_rows,
    'names': SummaryTable.iterate_names_rows,
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('config', nargs='?')
    parser.add_argument('checkpoint', help="a checkpoint, or a builtin model's name")
    parser.add_argument('--limit', type=int, metavar='N', help="each test set's first N images")
    parser.add_argument(
        '--precision', action='store_true', help='with a config: the table of thresholds instead'
    )
    summary, root = parser.add_argument_group('the summary table'), get_data_dir()
    summary.add_argument('--rows', nargs='+', choices=ROWS, help='default: all')
    for option, default, content in (
        ('--data-root', '', 'vcoco/, vsr/ and vrd/, each with val.jsonl and predicates.json'),
        ('--vcoco-annotations', 'vcoco/instances_vcoco_trainval_size.json', "V-COCO's labels"),
        ('--vcoco-images', 'coco', 'the held-out V-COCO images at full size'),
        ('--coco-root', 'coco', "COCO's annotations/, or YOLO's labels/"),
    ):
        description = f'{content}; default: {Path("$MMRAHP_DATA", default)}'
        summary.add_argument(
            option, type=Path, default=root / default, metavar='PATH', help=description
        )
    args = parser.parse_args(argv)
    if args.limit is not None and args.limit < 1:
        parser.error(f'--limit must be at least 1, not {args.limit}')
    if args.rows if args.config else args.precision:
        parser.error('--precision needs a config, and --rows takes none')
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    inferencer = SceneGraphInferencer(args.checkpoint)
    inferencer.model.set_feature_caching(True)
    header: Sequence[str]
    rows: Iterable[Sequence[object]]
    if args.config is None:
        paths = args.data_root, args.vcoco_annotations, args.vcoco_images.absolute()
        table = SummaryTable(inferencer, *paths, args.coco_root, args.limit)
        header = SUMMARY_HEADER
        rows = chain.from_iterable(ROWS[name](table) for name in args.rows or ROWS)
    else:
        evaluation = recall.load_config_evaluation(args.config, inferencer, args.limit)
        header, rows = recall.RECALL_HEADER, recall.iterate_recall_rows(evaluation)
        if args.precision:
            header, rows = recall.PRECISION_HEADER, recall.iterate_precision_rows(evaluation)
    for line in format_markdown_table(header, rows):
        print(line, flush=True)


if __name__ == '__main__':
    with exit_on_input_error('results.py'):
        main()
