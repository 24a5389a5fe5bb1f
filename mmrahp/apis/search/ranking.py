"""Ranking any mix of images, directories and indexes by a query."""

import os
from collections.abc import Iterable, Iterator

from mmrahp.apis.batch.progress import show_progress
from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.apis.search.extraction import (
    ErrorHandler,
    extract_images,
    list_image_files,
    list_inputs,
)
from mmrahp.apis.search.index import ImageIndex
from mmrahp.apis.search.query import DEFAULT_TOP, Query, QueryLike, validate_search_options
from mmrahp.apis.search.scoring import ModelLike, QueryScorer, load_inferencer, select_hits
from mmrahp.apis.search.storage import is_index
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.photos import ImageSource
from mmrahp.utils.errors import InputError


def search_images(
    query: QueryLike,
    inputs: ImageSource | Iterable[ImageSource],
    top: int = DEFAULT_TOP,
    threshold: float = 0.0,
    *,
    model: ModelLike = None,
    device: str | None = None,
    shortlist: int | None = None,
    on_error: ErrorHandler | None = None,
) -> list[SceneGraph]:
    """Return a graph of the matching triplets for each of the ``top`` best images, best first.

    A graph's ``extra['score']`` is its best triplet's score, or 0 if it has none. An image that
    is not a file also has ``extra['input_index']``, its index in ``inputs``.

    Example:
        >>> [hit] = search_images('person, riding, horse', 'image.jpg')
        >>> hit.extra['score']

    Args:
        query: ``'SUBJECT, PREDICATE, OBJECT'`` or three strings, with ``'*'`` for any name.
        inputs: Image files, directories, indexes, or images in memory.
        threshold: The minimum score of an image.
        model: A builtin model's name, a checkpoint or an inferencer. See :class:`ImageIndex`.
        shortlist: For each index, as in :meth:`ImageIndex.search`.
        on_error: Receives the cause for each unreadable image, which is then skipped. If None,
            an unreadable image raises an ``InputError``.
    """
    query, inputs = Query.parse(query), list_inputs(inputs)
    validate_search_options(top, threshold)
    paths, indexes = [], []
    in_memory: list[tuple[int | None, ImageSource]] = []
    for input_index, source in enumerate(inputs):
        if not isinstance(source, str | os.PathLike):
            in_memory.append((input_index, source))
        elif is_index(source):
            indexes.append(ImageIndex(source, model, device))
            model = indexes[0].inferencer  # Scores of different models are not comparable.
        else:
            paths.append(source)
    sources = [(None, path) for path in list_image_files(paths)] + in_memory
    hits = [hit for index in indexes for hit in index.search(query, top, threshold, shortlist)]
    if sources:
        graphs = _score_images(load_inferencer(model, device), query, sources, on_error)
        hits += select_hits(graphs, top, threshold)
    # An image may be in several inputs.
    unique = {os.path.abspath(hit.image) if hit.image else id(hit): hit for hit in hits}
    return select_hits(unique.values(), top, threshold)


def _score_images(
    inferencer: SceneGraphInferencer,
    query: Query,
    sources: list[tuple[int | None, ImageSource]],
    on_error: ErrorHandler | None,
) -> Iterator[SceneGraph]:
    scorer = QueryScorer(inferencer.model, query)
    scenes = extract_images(inferencer, (source for _, source in sources))
    progress = show_progress(scenes, [False] * len(sources), True)
    for scene, (input_index, _) in zip(progress, sources, strict=True):
        if not isinstance(scene, InputError):
            graph = scorer.score_image(scene)
            graph.extra |= {} if input_index is None else {'input_index': input_index}
            yield graph
        elif on_error:
            on_error(str(scene))
        else:
            raise scene
