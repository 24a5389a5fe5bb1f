"""Train and test a config once for each value of one key; print the results and plot them.

The config holds ``sweep = dict(key=..., values=[...])``, with optional ``labels``, and ``seeds`` to
repeat each value. A repeated command skips finished runs and resumes an interrupted one.
"""

import argparse
import copy
import statistics
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from mmengine.config import Config

from mmrahp.engine.arguments import build_config_parser, load_config, read_config
from mmrahp.engine.experiment import ExperimentDriver, format_mean
from mmrahp.engine.overrides import apply_overrides
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.files import atomic_write, read_json, read_text
from mmrahp.utils.outputs import OutputGuard, add_overwrite_argument
from mmrahp.utils.tables import format_markdown_table

TOOLS_DIRECTORY = Path(__file__).parent
METRICS = ['R@100', 'mR@100', 'base/R@100', 'base/mR@100', 'novel/R@100', 'novel/mR@100']

Results = dict[str, dict[str, float]]


class SweepDriver(ExperimentDriver):
    """Runs train.py and test.py as subprocesses, so that each run releases all its memory."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args

    def evaluate(self, cfg: Config) -> dict[str, float]:
        """Return the metrics of one run. Those of another config in its directory are discarded."""
        config_path, metrics_path = get_run_paths(cfg)
        if self.args.use_stored_configs and config_path.is_file():
            cfg = read_config(config_path, dict(work_dir=cfg.work_dir))
        elif not config_path.is_file() or not is_same_run(config_path, cfg):
            if config_path.is_file() and any(Path(cfg.work_dir).glob('*.pth')):
                raise InputError(
                    f'{cfg.work_dir} has checkpoints of another config; choose another --work-dir, '
                    f'or add --use-stored-configs to continue with {config_path}'
                )
            metrics_path.unlink(missing_ok=True)
            with atomic_write(config_path) as file:
                file.write(cfg.pretty_text)
        return self.test(cfg, metrics_path)

    def run_training(self, cfg: Config) -> None:
        self._run_script('train.py', cfg, '--resume')

    def run_test(self, cfg: Config, checkpoint: Path | None) -> dict[str, float]:
        _, metrics_path = get_run_paths(cfg)
        self._run_script('test.py', cfg, *filter(None, [checkpoint]), '--out', metrics_path)
        return read_json(metrics_path)

    def _run_script(self, script: str, cfg: Config, *arguments: str | Path) -> None:
        config_path, _ = get_run_paths(cfg)
        command: list = [sys.executable, TOOLS_DIRECTORY / script]
        if self.args.processes > 1:
            command = ['bash', TOOLS_DIRECTORY / 'dist_run.sh', script, str(self.args.processes)]
        command += [config_path, *arguments, '--work-dir', cfg.work_dir, *['--amp'] * self.args.amp]
        command += [f'--import={module}' for module in self.args.imports]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise InputError(f'{script} failed on {config_path}; finished runs are kept')


def is_same_run(config_path: Path, cfg: Config) -> bool:
    """Compare the stored config with ``cfg``, except for keys that cannot change the metrics."""
    if read_text(config_path) == cfg.pretty_text:
        return True
    configs = [read_config(config_path, {}).to_dict(), cfg.to_dict()]
    for config in configs:
        config.pop('visualizer', None)
        config['default_hooks'] = {**(config.get('default_hooks') or {}), 'visualization': None}
    return configs[0] == configs[1]


def get_run_paths(cfg: Config) -> tuple[Path, Path]:
    """The config and metrics files. The Runner writes its own config copy inside ``work_dir``."""
    return Path(f'{cfg.work_dir}.py'), Path(cfg.work_dir, 'metrics.json')


def expand_sweep(cfg: Config) -> dict[str, list[Config]]:
    """Map the label of each value to its configs, one for each seed."""
    sweep = cfg.get('sweep') or {}
    if not sweep.get('key') or not isinstance(sweep.get('values'), list | tuple):
        raise InputError(f'{cfg.filename}: expected sweep = dict(key=..., values=[...])')
    labels = [str(label) for label in sweep.get('labels', sweep['values'])]
    if len(set(labels)) != len(sweep['values']):
        raise InputError(f'{cfg.filename}: sweep.labels needs one distinct label for each value')
    seeds = sweep.get('seeds')
    seeds = [seeds] if isinstance(seeds, int) else seeds or [None]
    configs: dict[str, list[Config]] = {}
    for index, (label, value) in enumerate(zip(labels, sweep['values'])):
        for seed in seeds:
            run_cfg = copy.deepcopy(cfg)
            apply_overrides(run_cfg, {sweep['key']: value})
            run_cfg.work_dir = str(Path(cfg.work_dir, f'run{index}'))
            if seed is not None:
                run_cfg.merge_from_dict({'randomness.seed': seed})
                run_cfg.work_dir += f'_seed{seed}'
            # A run's config must not change when values are appended to the sweep.
            run_cfg.pop('sweep')
            configs.setdefault(label, []).append(run_cfg)
    return configs


def summarize_runs(runs: list[dict[str, float]]) -> dict[str, float]:
    """The mean of each metric, and its sample standard deviation as NAME_std."""
    if len(runs) == 1:
        return runs[0]
    summary: dict[str, float] = {}
    for name in runs[0]:
        values = [metrics[name] for metrics in runs]
        summary |= {name: statistics.fmean(values), f'{name}_std': statistics.stdev(values)}
    return summary


def format_results(key: str, results: Results, metrics: list[str]) -> str:
    rows = [
        [label, *(format_mean(row[name], row.get(f'{name}_std')) for name in metrics)]
        for label, row in results.items()
    ]
    return ''.join(f'{line}\n' for line in format_markdown_table([key, *metrics], rows))


def plot_results(key: str, results: Results, metrics: list[str]) -> Figure:
    figure = Figure(figsize=(7, 4), layout='constrained')
    axes = figure.subplots()
    for name in metrics:
        axes.plot([row[name] for row in results.values()], marker='o', label=name)
    axes.set_xticks(range(len(results)), list(results), parse_math=False)
    axes.set_xlabel(key, parse_math=False)
    axes.set_ylabel('recall, %')
    axes.grid(alpha=0.3)
    figure.legend(loc='outside right upper')
    return figure


def main() -> None:
    parser = build_config_parser(__doc__)
    parser.add_argument('--processes', type=int, default=1, help='for each run; one for each GPU')
    parser.add_argument('--amp', action='store_true', help='train and test in mixed precision')
    parser.add_argument('--metrics', nargs='+', default=METRICS, help='the columns to show')
    parser.add_argument(
        '--use-stored-configs',
        action='store_true',
        help='continue existing runs with their own configs, even if CONFIG has changed since',
    )
    add_overwrite_argument(parser)
    args = parser.parse_args()
    cfg, driver = load_config(args), SweepDriver(args)

    work_dir, guard = Path(cfg.work_dir), OutputGuard(args.overwrite, inputs=[args.config])
    for suffix in ('json', 'md', 'png'):
        guard.check(work_dir / f'results.{suffix}')
    results = {
        label: summarize_runs(list(map(driver.evaluate, configs)))
        for label, configs in expand_sweep(cfg).items()
    }
    guard.write_json(work_dir / 'results.json', results)
    metrics = [name for name in args.metrics if all(name in row for row in results.values())]
    if not metrics:
        raise InputError(f'no run reports any of --metrics; see {work_dir / "results.json"}')
    table = format_results(cfg.sweep.key, results, metrics)
    with guard.open(work_dir / 'results.md') as file:
        file.write(table)
    with guard.open(work_dir / 'results.png', 'wb') as file:
        plot_results(cfg.sweep.key, results, metrics).savefig(file, format='png', dpi=150)
    print(table, end='')


if __name__ == '__main__':
    with exit_on_input_error('sweep.py'):
        main()
