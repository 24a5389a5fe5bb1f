"""Building the responses about a graph, for an uploaded image or a search hit."""

import io
from typing import Any

import orjson
from fastapi import HTTPException, Response

from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.apis.server import schemas
from mmrahp.apis.server.image_store import UploadedImage
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.photos import ImageSource
from mmrahp.visualization.diagram import Node, compute_layout
from mmrahp.visualization.rendering import draw_graph, save_visualization
from mmrahp.visualization.tags import get_canvas_size, place_tags, scale_boxes

JPEG_ROUTE_OPTIONS: dict[str, Any] = {
    'response_class': Response,
    'responses': {200: {'content': {'image/jpeg': {}}}},
}
# The page scales the largest layout that fits, so these are close enough to keep the font size.
_DISPLAY_SIDES = (160, 200, 250, 320, 400, 500, 640, 800)
_MAX_PHONE_IMAGE_HEIGHT = 250


def build_json_response(content: Any) -> Response:
    """Encode ``content`` in this thread. FastAPI would do so on the event loop."""
    return Response(orjson.dumps(content), media_type='application/json')


def build_jpeg_response(jpeg: bytes) -> Response:
    return Response(jpeg, media_type='image/jpeg')


def build_visualization_response(image: ImageSource, graph: SceneGraph) -> Response:
    jpeg = io.BytesIO()
    save_visualization(draw_graph(image, graph), jpeg)
    return build_jpeg_response(jpeg.getvalue())


def build_upload_response(uploaded: UploadedImage) -> schemas.UploadResponse:
    return schemas.UploadResponse(id=uploaded.id, width=uploaded.size[0], height=uploaded.size[1])


def select_prompts(
    inferencer: SceneGraphInferencer,
    uploaded: UploadedImage,
    graph: SceneGraph,
    index: int,
    predicates: list[str] | None,
) -> list[schemas.RegionPrompt]:
    """Return the region prompts of relation ``index``, or raise a 404 if it is out of range."""
    if not 0 <= index < len(graph.relations):
        raise HTTPException(404, f'index {index}: the graph has {len(graph.relations)} relations')
    prompts = inferencer.explain(uploaded.features, graph, index, predicates)
    return [schemas.RegionPrompt(description=text, score=score) for text, score in prompts]


def lay_out_graph(graph: SceneGraph) -> dict[str, Any]:
    """Return the fields of ``schemas.GraphLayout``."""
    diagram = compute_layout(graph)
    tag_layouts = [_lay_out_tags(graph, diagram.nodes, side) for side in _DISPLAY_SIDES]
    return {'graph': graph.to_dict(), 'diagram': diagram, 'tag_layouts': tag_layouts}


def _lay_out_tags(graph: SceneGraph, nodes: list[Node], long_side: int) -> dict[str, Any]:
    graph_size = graph.width, graph.height
    width, height = (max(round(side * long_side / max(graph_size)), 1) for side in graph_size)
    # On a phone, a portrait image is limited by its height, and tags can use the space beside it.
    is_small_portrait = width <= height <= _MAX_PHONE_IMAGE_HEIGHT
    size = get_canvas_size((round(1.5 * height) if is_small_portrait else width, height))
    left = (size[0] - width) // 2
    boxes = scale_boxes([graph.objects[n.index].box for n in nodes], graph_size, (width, height))
    tags = place_tags(boxes + (left, 0, left, 0), [node.text for node in nodes], size)
    return {'size': size, 'image_bounds': (left, 0, left + width, height), 'tags': tags}
