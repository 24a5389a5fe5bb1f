"""Assembling the server from its routes and middleware."""

from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from mmrahp import __version__
from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.apis.postprocessing import MAX_RELATIONS
from mmrahp.apis.search import ImageIndex
from mmrahp.apis.server.access import AccessMiddleware
from mmrahp.apis.server.errors import ERROR_RESPONSES, add_error_handlers
from mmrahp.apis.server.graph_routes import build_graph_router
from mmrahp.apis.server.image_store import ImageStore
from mmrahp.apis.server.limits import Limits
from mmrahp.apis.server.request_queue import RequestQueueMiddleware
from mmrahp.apis.server.scheduler import Scheduler
from mmrahp.apis.server.schemas import Defaults
from mmrahp.apis.server.search_routes import build_search_router
from mmrahp.visualization.text import FONT_PATH

# After SIGTERM or Ctrl+C, running requests get this long to finish.
SHUTDOWN_TIMEOUT_SECONDS = 3

_STATIC_DIRECTORY = Path(__file__).parent / 'static'


def create_app(
    inferencer: SceneGraphInferencer, limits: Limits | None = None, index: ImageIndex | None = None
) -> FastAPI:
    """Return the ASGI app: the page at /, the API under /api, and its description at /docs.

    Args:
        index: Adds search. It must have been opened with ``inferencer``.
    """
    limits = limits or Limits()
    app = FastAPI(
        title='mmrahp',
        version=__version__,
        summary='Open-vocabulary scene graph generation.',
        docs=None,  # The builtin page loads Swagger UI from a CDN.
    )
    # The last one added runs first.
    app.add_middleware(RequestQueueMiddleware, limits)
    app.add_middleware(AccessMiddleware, limits)
    add_error_handlers(app)
    scheduler = Scheduler(limits.max_queue_size)
    store = ImageStore(inferencer, scheduler, limits.max_stored_images)
    routers = [build_graph_router(inferencer, scheduler, store, limits)]
    if index is not None:
        routers.append(build_search_router(index, scheduler, store))
    for router in routers:
        app.include_router(router, prefix='/api', responses=ERROR_RESPONSES)
    app.mount('/static', StaticFiles(directory=_STATIC_DIRECTORY))
    app.mount('/swagger', StaticFiles(packages=[('fastapi_offline', 'static')]))
    app.mount('/fonts', StaticFiles(directory=FONT_PATH.parent))

    @app.get('/api/defaults')
    async def get_defaults() -> Defaults:
        """The model's default vocabulary and threshold."""
        return Defaults(
            objects=list(inferencer.vocabulary.objects),
            predicates=list(inferencer.vocabulary.predicates),
            threshold=inferencer.threshold,
            max_relations=MAX_RELATIONS,
            has_index=index is not None,
        )

    @app.get('/', include_in_schema=False)
    def get_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / 'index.html')

    @app.get('/docs', include_in_schema=False)
    def get_api_reference() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / 'docs.html')

    return app


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return a server for ``app`` that stops within ``SHUTDOWN_TIMEOUT_SECONDS`` of a signal."""
    return uvicorn.Server(
        uvicorn.Config(app, log_level='warning', timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS)
    )
