"""Scoring statements about given boxes."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from mmrahp.apis.inferencer import ImageFeatures
from mmrahp.apis.inputs import Boxes, parse_boxes
from mmrahp.apis.search.scoring import ModelLike, load_inferencer, read_scored_pairs
from mmrahp.structures.graph import get_task
from mmrahp.structures.names import clean_names
from mmrahp.structures.photos import ImageSource
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError


def score_triplets(
    image: ImageSource | ImageFeatures,
    boxes: Boxes,
    triplets: Iterable[tuple[int, str, int]],
    *,
    model: ModelLike = None,
    device: str | None = None,
) -> list[float]:
    """Return the probability of each triplet's predicate, given that its two boxes are correct.

    Example:
        >>> boxes = [SceneObject('man', (40, 10, 90, 70)), SceneObject('horse', (0, 40, 130, 120))]
        >>> score_triplets('image.jpg', boxes, [(0, 'riding', 1), (0, 'feeding', 1)])

    Args:
        image: An image, or the result of the inferencer's ``look``.
        boxes: The objects, in any form that the inferencer's ``boxes`` takes. An unlabeled one
            gets the best default name.
        triplets: (subject index, predicate, object index), with indices into ``boxes``.
        model: A builtin model's name, a checkpoint or an inferencer; the default model if None.
    """
    objects, triplets = parse_boxes(boxes) or [], list(triplets)
    for triplet in triplets:
        _validate_triplet(triplet, len(objects))
    if not triplets:
        return []
    inferencer = load_inferencer(model, device)
    if not isinstance(image, ImageFeatures):
        [image] = inferencer.extract_features([image], get_task(objects))
    predicates = [clean_names([predicate], 'triplets')[0] for _, predicate, _ in triplets]
    if get_task(objects) == 'sgcls':
        objects = inferencer.describe(image, None, predicates, top=1, boxes=objects).objects
    sample = inferencer.forward(image, None, predicates, objects, top=1)
    pairs, _, probabilities = read_scored_pairs(inferencer.model, sample)
    rows = {tuple(pair): row for row, pair in enumerate(pairs.tolist())}
    columns = sample.request.vocabulary.names.predicate_ids
    return [
        float(probabilities[rows[subject, target], columns[normalize_name(predicate)]])
        for (subject, _, target), predicate in zip(triplets, predicates)
    ]


def _validate_triplet(triplet: Any, box_count: int) -> None:
    match triplet:
        case (Integral() as subject, str(), Integral() as target):
            if subject == target or not all(int(i) in range(box_count) for i in (subject, target)):
                raise InputError(
                    f'triplets: {triplet!r} needs two different indices within 0..{box_count - 1}'
                )
        case _:
            raise InputError(
                f'triplets: expected (subject index, predicate, object index), not {triplet!r:.80}'
            )
