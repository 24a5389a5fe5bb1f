"""The paper's Figure 4: the phrases with the highest attention from a class's end token."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import shorten

from matplotlib.figure import Figure

from mmrahp.utils.files import atomic_write

MAX_LABEL_LENGTH = 40
PhraseScores = Mapping[str, float]


def select_top_phrases(scores: PhraseScores, count: int) -> dict[str, float]:
    return dict(sorted(scores.items(), key=lambda item: -item[1])[:count])


def draw_attention(
    columns: Mapping[str, Sequence[PhraseScores]], class_names: Sequence[str], output_path: Path
) -> None:
    """Draw one row of bar charts for each class, and one column for each model.

    Args:
        columns: Maps a model's title to each class's phrase scores, in descending order.
        class_names: The row titles.
        output_path: Its suffix selects the format.
    """
    bar_count = max(len(scores) for column in columns.values() for scores in column)
    size = (5.5 * len(columns), (0.9 + 0.3 * bar_count) * len(class_names) + 0.4)
    figure = Figure(figsize=size, layout='constrained')
    grid = figure.subplots(len(class_names), len(columns), squeeze=False, sharex='row')
    for index, (title, column) in enumerate(columns.items()):
        for axes, name, scores in zip(grid[:, index], class_names, column):
            bar_indices = range(len(scores))
            axes.bar_label(
                axes.barh(bar_indices, list(scores.values()), color=f'C{index}'), fmt=' %.3f'
            )
            labels = [shorten(phrase, MAX_LABEL_LENGTH, placeholder='…') for phrase in scores]
            axes.set_yticks(bar_indices, labels, parse_math=False)
            axes.set_title(f'{name} ({title})', loc='left', fontsize='medium', parse_math=False)
            axes.invert_yaxis()
            axes.margins(x=0.2)
            axes.spines[['top', 'right']].set_visible(False)
    figure.supxlabel('attention of the end token in the last block', fontsize='medium')
    with atomic_write(output_path, 'wb') as file:
        figure.savefig(file, format=output_path.suffix[1:].lower(), dpi=150)
