"""The request and response models of the HTTP API, which also generate its OpenAPI document."""

from typing import Annotated, Any

from fastapi import Path, UploadFile
from pydantic import BaseModel, ConfigDict, Field

from mmrahp.apis.limits import MAX_TOP
from mmrahp.apis.server.limits import Limits
from mmrahp.structures.graph import Box
from mmrahp.structures.names import clean_names, split_names
from mmrahp.utils.errors import InputError
from mmrahp.visualization.diagram import Diagram
from mmrahp.visualization.tags import Tag

MAX_SEARCH_TOP = 100

_NAMES_HELP = (
    "A list, or text with commas or line breaks, such as `{}`. Default: the model's own vocabulary."
)
# Swagger UI fills a form field that has no example with a placeholder, and submits that.
_EMPTY_EXAMPLE = ['']

RelationIndex = Annotated[int, Path(openapi_examples={'the best relation': {'value': 0}})]


class GraphRequest(BaseModel):
    """The vocabulary, and the options that select relations."""

    # This example has relations in any image with two objects.
    model_config = ConfigDict(
        extra='forbid',
        json_schema_extra={'examples': [{'objects': None, 'predicates': None, 'top': 5}]},
    )

    objects: list[str] | str | None = Field(
        None, description=_NAMES_HELP.format('person, bike'), examples=_EMPTY_EXAMPLE
    )
    predicates: list[str] | str | None = Field(
        None, description=_NAMES_HELP.format('ride, next to'), examples=_EMPTY_EXAMPLE
    )
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The minimum score. Default: the model's, relaxed if few relations reach it.",
        examples=_EMPTY_EXAMPLE,
    )
    top: int | None = Field(
        None, ge=1, le=MAX_TOP, description='Keep the best N relations.', examples=_EMPTY_EXAMPLE
    )
    predicates_per_pair: int = Field(1, ge=1, description='Keep up to K for each ordered pair.')

    def parse_options(self, limits: Limits) -> dict[str, Any]:
        """Return the keyword arguments of ``SceneGraphInferencer.describe``."""
        return dict(
            objects=_parse_names(self.objects, 'objects', limits.max_objects),
            predicates=_parse_names(self.predicates, 'predicates', limits.max_predicates),
            top=self.top,
            threshold=self.threshold,
            predicates_per_pair=self.predicates_per_pair,
        )


def _parse_names(value: list[str] | str | None, field: str, max_count: int) -> list[str] | None:
    """A client's text is never interpreted as a path."""
    if value is None:
        return None
    names = split_names(value, field) if isinstance(value, str) else clean_names(value, field)
    if len(names) > max_count:
        raise InputError(
            f"{field}: {len(names):,} names exceed this server's limit of {max_count:,} "
            f'(--max-{field})'
        )
    return names


class PredictRequest(GraphRequest):
    """An image and the fields of a graph request, as one form."""

    model_config = ConfigDict(json_schema_extra=None)

    photo: UploadFile
    # A form has no lists. The fields keep their descriptions and examples.
    objects: str | None = GraphRequest.model_fields['objects']  # type: ignore[assignment]
    predicates: str | None = GraphRequest.model_fields['predicates']  # type: ignore[assignment]


class Defaults(BaseModel):
    """The values used for the fields that a request omits."""

    objects: list[str]
    predicates: list[str]
    threshold: float
    max_relations: int = Field(description='The most relations in a graph without `top`.')
    has_index: bool = Field(description='Whether the server has an index to search.')


class UploadResponse(BaseModel):
    """The scene id of an uploaded image, and its upright size in pixels."""

    id: str
    width: int
    height: int


class SceneObject(BaseModel):
    """An object; its box is [x1, y1, x2, y2] in pixels of the upright image."""

    label: str
    box: Box
    score: float | None = None


class Relation(BaseModel):
    """A triplet; subject and object are indices into the graph's objects."""

    subject: int
    predicate: str
    object: int
    score: float
    predicate_score: float
    novel: bool = Field(False, description='The model was never trained on this predicate.')


class Graph(BaseModel):
    """One line of scene-graph JSON Lines, with the best relations first."""

    image: str | None = None
    width: int
    height: int
    objects: list[SceneObject]
    relations: list[Relation]
    score: float | None = Field(None, description="In a search hit, the best triplet's score.")


class TagLayout(BaseModel):
    """A box label for each node, on a canvas of `size` that contains the image."""

    size: tuple[int, int]
    image_bounds: Box
    tags: list[Tag]


class GraphLayout(BaseModel):
    """A graph, the geometry of its diagram, and that of its box labels at several image sizes."""

    graph: Graph
    diagram: Diagram
    tag_layouts: list[TagLayout]


class GraphResponse(GraphLayout):
    """A predicted graph with its geometry."""

    threshold: float = Field(description='The minimum score that was applied.')
    empty_reason: str | None = Field(None, description='Why the graph has no relation.')
    best_score: float | None = Field(
        None, description='For an empty graph, the highest threshold that gives a relation.'
    )


class SearchRequest(BaseModel):
    """A triplet to search for."""

    model_config = ConfigDict(extra='forbid')

    query: str | tuple[str, str, str] = Field(
        description='`SUBJECT, PREDICATE, OBJECT`, or a list of the three; `*` is any name.',
        examples=['person, holding, *'],
    )
    top: int = Field(20, ge=1, le=MAX_SEARCH_TOP, description='Return the best N images.')


class Hit(BaseModel):
    """An image's file `name`, and the graph of its matching triplets."""

    id: str
    name: str
    graph: Graph


class IndexInfo(BaseModel):
    """The index that the server searches."""

    image_count: int


class RegionPrompt(BaseModel):
    """A region description, and its cosine similarity to the pair."""

    description: str
    score: float


class ErrorResponse(BaseModel):
    """The cause of an error, in one line."""

    detail: str
