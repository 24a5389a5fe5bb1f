"""Measure `mmrahp search` on V-COCO's held-out images: quality, agreement, size, time and memory.

The images' features go through the feature cache, so a rerun runs no image model.
"""

import argparse
import multiprocessing
import resource
import shutil
import sqlite3
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score
from tqdm import tqdm

from mmrahp import ImageIndex, SceneGraphInferencer, build_index
from mmrahp.apis.search import Query
from mmrahp.apis.search.scoring import MIN_OBJECT_SCORE, QueryScorer
from mmrahp.apis.search.storage import FILENAME
from mmrahp.datasets.formats.coco_images import parse_image_id
from mmrahp.datasets.formats.vcoco import VCOCOReader
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.files import get_data_dir, read_json
from mmrahp.utils.resources import configs_dir
from mmrahp.utils.tables import format_markdown_table

MIN_IMAGE_COUNT = 8
COST_ONLY_IMAGE_COUNT = 64
TOP = 10
SHORT_SHORTLIST = 13
# Two scores within this distance are a near-tie.
TIE_TOLERANCE = 0.02
# Wildcards, and words outside both the default vocabulary and the detector's reference names.
OPEN_QUERIES = [
    '*, riding, *',
    'person, holding, *',
    '*, on, table',
    'person, *, dog',
    'person, kicking, ball',
    'kid, swinging, bat',
    'woman, wearing, necklace',
    'skier, gripping, ski pole',
]
TIMED_QUERIES = [
    'person, riding, horse',
    'person, sitting on, chair',
    'person, talking on, cell phone',
    *OPEN_QUERIES,
]

# A replica has its own summary, which the scan reads. Its features are those of its original,
# through a view: a query reads only its shortlist's, and 100,000 copies would fill 23 GB.
_REPLICATE = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TEMPORARY TABLE replicas AS
    WITH RECURSIVE ids(id) AS (SELECT {original_count} + 1 UNION ALL SELECT id + 1 FROM ids)
    SELECT id AS replica, (id - 1) % {original_count} + 1 AS id FROM ids
    LIMIT {count} - {original_count};
INSERT INTO contents SELECT replica, replica, width, height FROM replicas JOIN contents USING (id);
INSERT INTO files SELECT '/' || replica, 0, 0, replica FROM replicas;
ALTER TABLE features RENAME TO originals;
CREATE VIEW features AS SELECT contents.id, data FROM contents
    JOIN originals ON originals.id = (contents.id - 1) % {original_count} + 1;
"""

type Row = tuple[str, str]


def read_labeled_images(image_ids: list[int]) -> dict[Query, np.ndarray]:
    """For each triplet that `MIN_IMAGE_COUNT` images have, whether each of ``image_ids`` does."""
    reader = VCOCOReader(path=get_data_dir() / 'vcoco' / 'instances_vcoco_trainval_size.json')
    labels: dict[Query, np.ndarray] = defaultdict(lambda: np.zeros(len(image_ids), bool))
    rows = {image_id: row for row, image_id in enumerate(image_ids)}
    for annotation in reader.read(ValidationReport()):
        if (row := rows.get(parse_image_id(annotation.image))) is not None:
            for triplet in annotation.to_graph(reader.vocabulary).triplets():
                labels[Query(*triplet)][row] = True
    return {query: mask for query, mask in labels.items() if mask.sum() >= MIN_IMAGE_COUNT}


def score_directly(
    inferencer: SceneGraphInferencer, paths: list[Path], queries: list[Query]
) -> tuple[np.ndarray, np.ndarray]:
    """Direct search's scores [queries, images], and the best detection's of each query's object."""
    model = inferencer.model
    scorers = [QueryScorer(model, query) for query in queries]
    names = Vocabulary(sorted({query.object for query in queries if query.object}), ())
    detector_queries = model.detector.compile_vocabulary(names, 'sgdet')
    scores, object_scores = np.zeros((2, len(queries), len(paths)))
    for column, path in enumerate(tqdm(paths, 'Direct search', mininterval=10)):
        scene = inferencer.look(path)
        logits = model.detector.adapter(scene.features.detector, detector_queries)
        best_scores = dict(zip(names.objects, logits.amax(dim=0).sigmoid().tolist()))
        for row, scorer in enumerate(scorers):
            object_scores[row, column] = best_scores.get(scorer.query.object or '', 1)
            if object_scores[row, column] >= MIN_OBJECT_SCORE:  # Otherwise the score is 0.
                scores[row, column] = scorer.score_image(scene).extra['score']
    return scores, object_scores


def measure_quality(
    labels: dict[Query, np.ndarray], scores: np.ndarray, object_scores: np.ndarray
) -> Iterator[Row]:
    for name, values in (('search', scores), ("the object's score alone", object_scores)):
        mean = statistics.mean(map(average_precision_score, labels.values(), values))
        yield f'mAP of {name}, {len(labels)} triplets', f'{100 * mean:.1f}'


def measure_agreement(
    index: ImageIndex, paths: list[Path], queries: list[Query], scores: np.ndarray, kind: str
) -> Iterator[Row]:
    """Compare the index's top images with the direct ``scores`` [queries, images]."""
    columns = {str(path.absolute()): column for column, path in enumerate(paths)}
    shared_counts, gaps = [], []
    for query, row in zip(queries, scores):
        selected = [columns[str(hit.image)] for hit in index.search(query, TOP)]
        shared_counts.append(np.sum(row[selected] >= np.sort(row)[-TOP]))
        # How far the best image that the index omits is above the worst that it returns.
        gaps.append(max(np.delete(row, selected).max() - row[selected].min(), 0))
    workload = f'{len(queries)} {kind} queries'
    yield f'top {TOP} images that both searches share, {workload}', f'{np.mean(shared_counts):.2f}'
    agreeing_count = sum(gap <= TIE_TOLERANCE for gap in gaps)
    yield (
        f'queries that agree within {TIE_TOLERANCE} (largest gap), {workload}',
        f'{agreeing_count} ({max(gaps):.3f}, "{queries[np.argmax(gaps)]}")',
    )


def replicate_index(source: Path, target: Path, count: int) -> None:
    shutil.copytree(source, target)
    with closing(sqlite3.connect(target / FILENAME)) as connection:
        summaries = [data for (data,) in connection.execute('SELECT data FROM summaries')]
        connection.executescript(_REPLICATE.format(count=count, original_count=len(summaries)))
        rows = ((i + 1, summaries[i % len(summaries)]) for i in range(len(summaries), count))
        connection.executemany('INSERT INTO summaries VALUES (?, ?)', rows)
        connection.commit()


def time_queries(directory: Path, model: str | None) -> list[Row]:
    """Runs in its own process, whose peak memory is then that of searching."""
    index = ImageIndex(directory, model, 'cpu')
    workload = f'{len(index):,} images'

    def time_query(query: str, shortlist: int | None = None) -> tuple[float, float]:
        start, cpu_start = time.perf_counter(), time.process_time()
        index.search(query, TOP, shortlist=shortlist)
        return time.perf_counter() - start, time.process_time() - cpu_start

    index.search('kid, *, person', TOP)  # Loads the pooling layers.
    rows = []
    for kind, shortlist in (('default', None), ('short', SHORT_SHORTLIST)):
        durations = zip(*(time_query(query, shortlist) for query in TIMED_QUERIES))
        value = '; '.join(f'{statistics.median(d):.2f} ({max(d):.2f})' for d in durations)
        rows.append((f'{workload}, {kind} shortlist: median (maximum) seconds; CPU seconds', value))
    rows.append((f'{workload}: peak GB', f'{get_peak_gb():.2f}'))
    word = uuid.uuid4().hex[:4]  # It is not in the text cache.
    seconds = time_query(f'person, holding {word}, {word} cup')
    value = f'{seconds[0]:.1f} ({seconds[1]:.1f}); {get_peak_gb():.2f}'
    return [*rows, (f'{workload}, new words: seconds (CPU seconds); peak GB', value)]


def get_peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def generate_rows(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    # A child inherits its parent's peak memory, so the children are forked from a small server.
    context = multiprocessing.get_context('forkserver')
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(int).result()
    image_ids = read_json(configs_dir() / '_base_' / 'names' / 'vcoco_held_out_images.json')
    image_ids = image_ids[:COST_ONLY_IMAGE_COUNT] if args.cost_only else image_ids
    paths = [args.images / f'{image_id:012d}.jpg' for image_id in image_ids]
    inferencer = SceneGraphInferencer(args.model)
    inferencer.model.set_feature_caching(True)
    if not args.cost_only:
        labels, open_queries = read_labeled_images(image_ids), list(map(Query.parse, OPEN_QUERIES))
        scores, object_scores = score_directly(inferencer, paths, [*labels, *open_queries])
        yield from measure_quality(labels, scores, object_scores)

    build_index(paths, directory := scratch / 'index', model=inferencer)
    size = (directory / FILENAME).stat().st_size / len(paths)
    yield f'kB for each of {len(paths)} images', f'{size / 1000:.0f}'
    index = ImageIndex(directory, inferencer)
    if not args.cost_only:
        yield from measure_agreement(index, paths, [*labels], scores[: len(labels)], 'V-COCO')
        yield from measure_agreement(index, paths, open_queries, scores[len(labels) :], 'open')
    for query in TIMED_QUERIES:  # Fills the text cache.
        index.search(query, top=1, shortlist=1)
    for count in args.replicas:
        replicate_index(directory, scratch / 'replicas', count)
        with ProcessPoolExecutor(1, context) as pool:
            yield from pool.submit(time_queries, scratch / 'replicas', args.model).result()
        shutil.rmtree(scratch / 'replicas')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        '--images',
        type=Path,
        default=get_data_dir() / 'coco' / 'train2017',
        help="COCO's full-size training images (default: $MMRAHP_DATA/coco/train2017)",
    )
    parser.add_argument('--model', help='a checkpoint (default: the default model)')
    parser.add_argument(
        '--cost-only',
        action='store_true',
        help=f'skip quality and agreement, and replicate only {COST_ONLY_IMAGE_COUNT} images',
    )
    parser.add_argument(
        '--replicas',
        type=int,
        nargs='*',
        default=[10_000, 100_000],
        metavar='COUNT',
        help='the index sizes to time; each image takes 42 kB of temporary disk space',
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for line in format_markdown_table(('measure', 'value'), generate_rows(args, Path(scratch))):
            print(line, flush=True)


if __name__ == '__main__':
    with exit_on_input_error('search.py'):
        main()
