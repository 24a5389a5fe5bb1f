"""Searching an index: a scan of the summaries, then the model on a shortlist's features."""

import os
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from mmrahp.apis.inferencer import ImageFeatures
from mmrahp.apis.search.compression import decompress_features
from mmrahp.apis.search.estimation import estimate_scores
from mmrahp.apis.search.identity import check_model, compute_model_checksum
from mmrahp.apis.search.query import DEFAULT_TOP, Query, QueryLike, validate_search_options
from mmrahp.apis.search.scoring import ModelLike, QueryScorer, load_inferencer, select_hits
from mmrahp.apis.search.storage import IndexStore, open_store
from mmrahp.apis.search.summaries import Summarizer
from mmrahp.structures.graph import SceneGraph
from mmrahp.utils.errors import InputError
from mmrahp.utils.resources import list_builtin_models
from mmrahp.visualization import draw_graph

# The default shortlist has `2 * top + SHORTLIST_MARGIN` images.
SHORTLIST_MARGIN = 5


class ImageIndex:
    """An index that :func:`build_index` wrote. Threads may share one.

    Each call opens the file, so it sees the images that were added since the last one.

    Example:
        >>> for hit in ImageIndex('library.index').search('person, riding, *'):
        ...     print(hit.image, hit.extra['score'], hit.triplets())

    Args:
        model: The model that built it: a builtin name, a checkpoint or an inferencer. If None, the
            builtin model that the index names, or else the default one.
        device: Such as ``'cpu'`` or ``'cuda:1'``; a GPU if None and there is one.
    """

    def __init__(
        self, directory: str | os.PathLike, model: ModelLike = None, device: str | None = None
    ) -> None:
        self.directory = Path(directory).absolute()
        with open_store(Path(directory)) as store:
            if model is None and store.metadata['model'] in list_builtin_models():
                model = store.metadata['model']
            self.inferencer = load_inferencer(model, device)
            self._summarizer = Summarizer(self.inferencer.model)
            self._model_checksum = compute_model_checksum(self.inferencer.model)
            try:
                check_model(store, self._model_checksum)
            except InputError as error:
                remedy = 'pass that one as --model, or rebuild it with `mmrahp index --overwrite`'
                raise InputError(f'{error}; {remedy}') from error

    def __len__(self) -> int:
        with open_store(self.directory) as store:
            return store.count_files()

    def search(
        self,
        query: QueryLike,
        top: int = DEFAULT_TOP,
        threshold: float = 0.0,
        shortlist: int | None = None,
    ) -> list[SceneGraph]:
        """Return the best images for ``query``, as :func:`search_images` does.

        Args:
            shortlist: The number of images that the model scores, in the order of their estimates;
                at least ``top``. If None, ``2 * top + 5``.
        """
        validate_search_options(top, threshold)
        scorer = QueryScorer(self.inferencer.model, Query.parse(query))
        count = 2 * top + SHORTLIST_MARGIN if shortlist is None else max(shortlist, top)
        with open_store(self.directory) as store:
            store.begin_snapshot()
            check_model(store, self._model_checksum)  # The index may have been rebuilt.
            content_ids = self._list_candidates(store, scorer, count)
            return select_hits(self._score_candidates(store, scorer, content_ids), top, threshold)

    def _list_candidates(self, store: IndexStore, scorer: QueryScorer, count: int) -> list[int]:
        """The ids of the ``count`` contents with the highest estimates."""
        content_ids = store.list_content_ids()
        if len(content_ids) <= count:
            return content_ids
        summaries = store.read_summaries(self._summarizer.dtype)
        estimates = estimate_scores(scorer, self._summarizer, summaries, count)
        if len(estimates) != len(content_ids):
            raise InputError(f'{store.path}: corrupt; an image has no summary')
        order = estimates.argsort(descending=True, stable=True)
        return [content_ids[index] for index in order[:count].tolist()]

    def _score_candidates(
        self, store: IndexStore, scorer: QueryScorer, content_ids: list[int]
    ) -> Iterator[SceneGraph]:
        for content_id in content_ids:
            graph = scorer.score_image(self._read_scene(store, content_id))
            for copy_index, path in enumerate(store.list_paths(content_id)):
                hit = deepcopy(graph) if copy_index else graph
                yield replace(hit, image=path, renderer=partial(draw_graph, path))

    def _read_scene(self, store: IndexStore, content_id: int) -> ImageFeatures:
        size, data = store.read_features(content_id)
        try:
            features = decompress_features(data, self.inferencer.device)
        except ValueError as error:
            raise InputError(f'{store.path}: corrupt features ({error})') from error
        # The model reads only the shape of the pixels.
        pixel = torch.zeros((), dtype=torch.uint8, device=self.inferencer.device)
        return ImageFeatures(size, store.path, pixel.expand(3, size[1], size[0]), features)
