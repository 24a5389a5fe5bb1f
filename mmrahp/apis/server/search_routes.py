"""The routes that search an index. A client names a hit by its id, and never by a path."""

import asyncio
import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import fastapi
import orjson
from fastapi import APIRouter, HTTPException, Response

from mmrahp.apis.search import ImageIndex
from mmrahp.apis.server import schemas
from mmrahp.apis.server.image_store import ImageStore, UploadedImage, encode_preview
from mmrahp.apis.server.lru_store import LruStore
from mmrahp.apis.server.responses import (
    JPEG_ROUTE_OPTIONS,
    build_jpeg_response,
    build_json_response,
    build_upload_response,
    build_visualization_response,
    lay_out_graph,
    select_prompts,
)
from mmrahp.apis.server.scheduler import Scheduler
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.photos import MIN_SIDE, decode_image, read_image_size
from mmrahp.visualization.contact_sheet import draw_hit

MAX_STORED_HITS = 5000

_THUMBNAIL_SIZE = (320, 224)

HitId = Annotated[str, fastapi.Path(description='An `id` that `POST /api/search` returned.')]


def build_search_router(
    image_index: ImageIndex, scheduler: Scheduler, store: ImageStore
) -> APIRouter:
    router = APIRouter()
    hits = LruStore[SceneGraph](MAX_STORED_HITS, 'unknown or evicted hit id; search again')
    decoding_lock = asyncio.Lock()  # One full-size image in memory at a time.

    async def render_image(build_response: Callable[[], Response]) -> Response:
        async with decoding_lock:
            return await scheduler.run(build_response)

    async def add_to_store(hit: SceneGraph) -> UploadedImage:
        with (await scheduler.run(lambda: _get_image_path(hit))).open('rb') as file:
            return await store.add(file)

    @router.get('/index')
    def get_index() -> schemas.IndexInfo:
        """The size of the index."""
        return schemas.IndexInfo(image_count=len(image_index))

    @router.post('/search', response_model=list[schemas.Hit])
    async def search_index(request: schemas.SearchRequest) -> Response:
        """The indexed images that match a triplet best, best first."""
        graphs = await scheduler.run(lambda: image_index.search(request.query, request.top))
        records = []
        for graph in filter(lambda graph: graph.relations, graphs):
            record = _replace_undecodable_path(graph).to_dict()
            content = os.fsencode(graph.image or '') + orjson.dumps(record)
            hits.put(hit_id := hashlib.sha256(content).hexdigest(), graph)
            records.append({'id': hit_id, 'name': Path(record['image']).name, 'graph': record})
        return build_json_response(records)

    @router.get('/hits/{hit_id}', response_model=schemas.GraphLayout)
    async def get_hit(hit_id: HitId) -> Response:
        """A hit's matching triplets, with their geometry."""
        hit = hits.get(hit_id)

        def build_response() -> Response:
            _get_image_path(hit)
            return build_json_response(lay_out_graph(_replace_undecodable_path(hit)))

        return await scheduler.run(build_response)

    @router.get('/hits/{hit_id}/thumbnail', **JPEG_ROUTE_OPTIONS)
    async def get_thumbnail(hit_id: HitId) -> Response:
        """A small JPEG of the image, with the best matches marked."""
        hit = hits.get(hit_id)
        return await render_image(
            lambda: build_jpeg_response(encode_preview(draw_hit(hit, _THUMBNAIL_SIZE)))
        )

    @router.get('/hits/{hit_id}/photo', **JPEG_ROUTE_OPTIONS)
    async def get_hit_preview(hit_id: HitId) -> Response:
        """The upright image as JPEG, at most 1600 pixels on a side."""
        hit = hits.get(hit_id)

        def build_response() -> Response:
            decoded = decode_image(_get_image_path(hit), MIN_SIDE)
            return build_jpeg_response(encode_preview(decoded.image))

        return await render_image(build_response)

    @router.post('/hits/{hit_id}/picture', **JPEG_ROUTE_OPTIONS)
    async def visualize_hit(hit_id: HitId) -> Response:
        """The visualization of a hit's matching triplets."""
        hit = hits.get(hit_id)
        return await render_image(lambda: build_visualization_response(_get_image_path(hit), hit))

    @router.post('/hits/{hit_id}/scene')
    async def open_hit(hit_id: HitId) -> schemas.UploadResponse:
        """Extract the image's features as if it were uploaded, for graph requests."""
        return build_upload_response(await add_to_store(hits.get(hit_id)))

    @router.post('/hits/{hit_id}/relations/{index}/prompts')
    async def explain_hit(
        hit_id: HitId, index: schemas.RelationIndex
    ) -> list[schemas.RegionPrompt]:
        """The region prompts selected for one of a hit's triplets."""
        hit = hits.get(hit_id)
        uploaded, predicates = await add_to_store(hit), [r.predicate for r in hit.relations]
        return await scheduler.run(
            lambda: select_prompts(image_index.inferencer, uploaded, hit, index, predicates)
        )

    return router


def _get_image_path(hit: SceneGraph) -> Path:
    """Raise a 404 unless the file is still an image of the indexed size."""
    path = Path(hit.image or '')
    if not path.is_file() or read_image_size(path) != (hit.width, hit.height):
        raise HTTPException(404, f'{path.name!r} was removed or replaced; rerun `mmrahp index`')
    return path


def _replace_undecodable_path(hit: SceneGraph) -> SceneGraph:
    """JSON cannot hold a file name that is not valid Unicode."""
    return replace(hit, image=os.fsencode(hit.image or '').decode(errors='replace'))
