"""Plot curves from training logs, or summarize their iteration times."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean, pstdev

from mmrahp.evaluation.report import get_plot_format
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument
from mmrahp.utils.tables import format_markdown_table

#: Each scalar's values by step.
Log = dict[str, dict[int, float]]


def list_log_files(path: Path) -> list[Path]:
    """``path`` itself, or the logs of all the runs in a work directory, oldest first."""
    if not path.is_dir():
        return [path]
    paths = sorted([*path.glob('*/vis_data/scalars.json'), *path.glob('vis_data/scalars.json')])
    if not paths:
        raise InputError(f'{path}: contains no TIMESTAMP/vis_data/scalars.json')
    return paths


def read_log(path: Path) -> Log:
    """Each run replaces earlier ones from its first step on, so a resumed run is one curve."""
    records: list[dict] = []
    for log_path in list_log_files(path):
        run_records = []
        for line_number, line in enumerate(log_path.read_bytes().splitlines(), start=1):
            try:
                record = json.loads(line)
                run_records.append(record | {'step': int(record['step'])})
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f'{log_path}, line {line_number}: expected a JSON object with "step", as in '
                    'vis_data/scalars.json'
                ) from error
        if run_records:
            records = [r for r in records if r['step'] < run_records[0]['step']] + run_records
    log: Log = defaultdict(dict)
    for record in records:
        for key, value in record.items():
            # Validation logs its own `time` and `data_time`, at the step of a training record.
            if key.endswith('time') and 'loss' not in record:
                key = f'val/{key}'
            if key != 'step' and isinstance(value, int | float):
                log[key][record['step']] = value
    return dict(log)


def read_series(path: Path, keys: list[str]) -> Log:
    log = read_log(path)
    if missing := [key for key in keys if key not in log]:
        raise InputError(f'{path}: has no {missing[0]!r}; its keys are: {", ".join(log) or "none"}')
    return {key: log[key] for key in keys}


def plot_curves(args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    plot_format = get_plot_format(args.out)
    inputs = [file for path in args.logs for file in list_log_files(path)]
    guard = OutputGuard(args.overwrite, inputs)
    guard.check(args.out)
    labels = args.legend or list(map(str, args.logs))
    if len(labels) != len(args.logs):
        raise InputError(f'--legend has {len(labels)} labels for {len(args.logs)} logs')
    figure = Figure(figsize=(8, 1 + 2.5 * len(args.keys)), layout='constrained')
    subplots = figure.subplots(len(args.keys), sharex=True, squeeze=False)[:, 0]
    for path in args.logs:
        log = read_series(path, args.keys)
        for axes, key in zip(subplots, args.keys):
            axes.plot(list(log[key]), list(log[key].values()), marker='.' * (len(log[key]) < 50))
            axes.set_ylabel(key)
            axes.grid(True, alpha=0.3)
    subplots[0].legend(subplots[0].lines, labels)
    subplots[0].set_title(args.title)
    subplots[-1].set_xlabel('iteration')
    with guard.open(args.out, 'wb') as file:
        figure.savefig(file, format=plot_format, dpi=120)


def print_train_times(args: argparse.Namespace) -> None:
    rows = []
    for path in args.logs:
        times = list(read_series(path, ['time'])['time'].values())
        if not args.include_outliers:
            times = times[1:] or times
        statistics = mean(times), pstdev(times), min(times), max(times)
        rows.append([path, *(f'{value:.4f}' for value in statistics)])
    header = ['log', 'mean s/iteration', 'std', 'min', 'max']
    print(*format_markdown_table(header, rows), sep='\n')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    plot = commands.add_parser('plot_curve', help='plot losses or metrics against the iteration')
    timing = commands.add_parser('cal_train_time', help='print the time per training iteration')
    for command, run in ((plot, plot_curves), (timing, print_train_times)):
        command.add_argument(
            'logs', nargs='+', type=Path, metavar='LOG', help='a work directory or a scalars.json'
        )
        command.set_defaults(run=run)
    plot.add_argument(
        '--keys', nargs='+', default=['loss'], help='one subplot each (default: loss)'
    )
    plot.add_argument('--legend', nargs='+', help='one label for each log')
    plot.add_argument('--title')
    plot.add_argument('--out', required=True, metavar='FILE', help='.png, .svg, .pdf or .jpg')
    add_overwrite_argument(plot)
    timing.add_argument(
        '--include-outliers', action='store_true', help='include the first logging interval'
    )
    args = parser.parse_args()
    args.run(args)


if __name__ == '__main__':
    with exit_on_input_error('analyze_logs.py'):
        main()
