"""The routes that predict the graph of an uploaded image."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, File, Path, Response, UploadFile
from fastapi.concurrency import run_in_threadpool

from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.apis.server import schemas
from mmrahp.apis.server.image_store import ImageStore, UploadedImage
from mmrahp.apis.server.limits import Limits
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

SceneId = Annotated[str, Path(description='The `id` that `POST /api/scenes` returned.')]


def build_graph_router(
    inferencer: SceneGraphInferencer, scheduler: Scheduler, store: ImageStore, limits: Limits
) -> APIRouter:
    router = APIRouter()

    def describe(uploaded: UploadedImage, options: dict[str, Any]) -> SceneGraph:
        return inferencer.describe(uploaded.features, **options)

    async def parse_options(request: schemas.GraphRequest) -> dict[str, Any]:
        return await run_in_threadpool(request.parse_options, limits)

    @router.post('/predict', response_model=schemas.Graph)
    async def predict(request: Annotated[schemas.PredictRequest, File()]) -> Response:
        """Upload an image and predict its scene graph.

        If it has no relation, the `Empty-Reason` header says why.
        """
        options, uploaded = await parse_options(request), await store.add(request.photo.file)

        def build_response() -> Response:
            graph = replace(describe(uploaded, options), image=request.photo.filename)
            response = build_json_response(graph.to_dict())
            if graph.empty_reason:
                reason = graph.empty_reason.encode('ascii', 'backslashreplace')
                response.headers['Empty-Reason'] = reason.decode()
            return response

        return await scheduler.run(build_response)

    @router.post('/scenes')
    async def upload_image(photo: UploadFile) -> schemas.UploadResponse:
        """Extract an image's features once, for any number of graph requests."""
        return build_upload_response(await store.add(photo.file))

    @router.get('/scenes/{scene_id}/photo', **JPEG_ROUTE_OPTIONS)
    async def get_preview(scene_id: SceneId) -> Response:
        """The upright image as JPEG, at most 1600 pixels on a side."""
        return build_jpeg_response(store.get(scene_id).preview)

    @router.post('/scenes/{scene_id}/graph', response_model=schemas.GraphResponse)
    async def predict_graph(scene_id: SceneId, request: schemas.GraphRequest) -> Response:
        """Predict an uploaded image's graph for this vocabulary."""
        uploaded, options = store.get(scene_id), await parse_options(request)

        def build_response() -> Response:
            graph = describe(uploaded, options)
            content = lay_out_graph(graph)
            selection = inferencer.build_selection(request.top, request.threshold)
            # The default threshold may have been relaxed, down to `min_score`.
            last_score = graph.relations[-1].score if graph.relations else None
            content['threshold'] = min(selection.threshold, last_score or selection.min_score)
            if graph.empty_reason:
                content['empty_reason'] = graph.empty_reason
                if relations := describe(uploaded, options | {'threshold': 0}).relations:
                    content['best_score'] = relations[0].score
            return build_json_response(content)

        return await scheduler.run(build_response)

    @router.post('/scenes/{scene_id}/picture', **JPEG_ROUTE_OPTIONS)
    async def visualize_graph(scene_id: SceneId, request: schemas.GraphRequest) -> Response:
        """The visualization of that graph."""
        uploaded, options = store.get(scene_id), await parse_options(request)
        return await scheduler.run(
            lambda: build_visualization_response(uploaded.preview, describe(uploaded, options))
        )

    @router.post('/scenes/{scene_id}/relations/{index}/prompts')
    async def explain_relation(
        scene_id: SceneId, index: schemas.RelationIndex, request: schemas.GraphRequest
    ) -> list[schemas.RegionPrompt]:
        """The region prompts selected for one relation of that graph."""
        uploaded, options = store.get(scene_id), await parse_options(request)
        return await scheduler.run(
            lambda: select_prompts(
                inferencer, uploaded, describe(uploaded, options), index, options['predicates']
            )
        )

    return router
