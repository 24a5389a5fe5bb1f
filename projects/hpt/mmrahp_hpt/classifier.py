"""Image classification with a tuned checkpoint and any class names."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from mmrahp.engine.checkpoint import load_model, read_checkpoint
from mmrahp.structures.names import clean_names, read_names
from mmrahp.structures.photos import ImageSource
from mmrahp.utils.errors import InputError

from . import models
from .datasets.transforms import CenterView
from .language.knowledge import ClassSet, Language

BATCH_SIZE = 32


@dataclass(frozen=True)
class Prediction:
    """The top-1 class, its probability, and all class probabilities in descending order."""

    label: str
    score: float
    scores: dict[str, float]


def load_classifier(checkpoint: str | Path) -> tuple[Any, dict[str, Any]]:
    """Return the model, on its backbone's device, and the metadata of its training classes."""
    class_metadata = read_checkpoint(checkpoint).get('classes')
    if not isinstance(class_metadata, dict) or not {'names', 'template'} <= class_metadata.keys():
        raise InputError(f'{checkpoint}: not a checkpoint of a prompt-tuned classifier')
    model: Any = load_model(checkpoint)
    return model.to(model.backbone.device), class_metadata


class PhotoClassifier:
    """Classifies images with a prompt-tuned CLIP.

    Example:
        >>> classifier = PhotoClassifier('flowers.pth', classes=['rose', 'tulip', 'daisy'])
        >>> classifier('garden.jpg').label

    Args:
        checkpoint: From ``mmrahp-hpt tune``, ``tools/train.py`` or a protocol's run.
        classes: Class names, a comma-separated list or a file; the training classes by default.
        language: The path of HPT's language data for the classes. The default is the checkpoint's
            data if it covers all classes, and otherwise fallback templates.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        classes: str | os.PathLike | Iterable[str] | None = None,
        language: str | Path | None = None,
    ) -> None:
        self.model, self._class_metadata = load_classifier(checkpoint)
        self._transform = CenterView(self.model.backbone.image.image_size)
        self.set_classes(classes, language)

    def set_classes(
        self,
        classes: str | os.PathLike | Iterable[str] | None = None,
        language: str | Path | None = None,
    ) -> None:
        """Replace the class names. The arguments are as in the constructor."""
        names = (
            clean_names(self._class_metadata['names']) if classes is None else read_names(classes)
        )
        if len(names) < 2:
            raise InputError(f'classes needs at least two names, got {names}')
        language_data = language or self._get_stored_language(names)
        self.model.set_classes(ClassSet(names, self._class_metadata['template'], language_data))
        self.classes = names

    def _get_stored_language(self, names: Sequence[str]) -> Language | None:
        if not isinstance(self.model, models.HPT) or not self._class_metadata.get('described'):
            return None
        descriptions, structures = self._class_metadata.get('language', ({}, {}))
        stored = Language(descriptions, structures, 'the checkpoint')
        missing = [name for name in names if name not in stored]
        if not missing:
            return stored
        # The logits of classes with and without descriptions are not comparable.
        warnings.warn(
            f'this model was tuned with descriptions, and has none for {missing[0]!r}, so '
            'all classes use fallback templates; pass language data for better accuracy',
            stacklevel=2,
        )
        return None

    @overload
    def __call__(self, images: ImageSource) -> Prediction: ...

    @overload
    def __call__(self, images: list | tuple) -> list[Prediction]: ...

    def __call__(self, images: ImageSource | list | tuple) -> Prediction | list[Prediction]:
        """Classify a path, a PIL image or an array, or a list of them."""
        if not isinstance(images, list | tuple):
            return self._classify([self._transform(images)])[0]
        predictions = []
        for result in self.iterate_predictions(images):
            if isinstance(result, InputError):
                raise result
            predictions.append(result)
        return predictions

    def iterate_predictions(
        self, images: Iterable[ImageSource]
    ) -> Iterator[Prediction | InputError]:
        """Yield each image's prediction in order, or the error if it cannot be decoded.

        Images are classified in batches, while threads decode the next batch.
        """
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            decoded = executor.map(self._decode_image, images, buffersize=BATCH_SIZE)
            for batch in batched(decoded, BATCH_SIZE, strict=False):
                valid = [item for item in batch if isinstance(item, Tensor)]
                predictions = iter(self._classify(valid) if valid else ())
                for item in batch:
                    yield item if isinstance(item, InputError) else next(predictions)

    def _decode_image(self, image: ImageSource) -> Tensor | InputError:
        try:
            return self._transform(image)
        except InputError as error:
            return error

    @torch.no_grad()
    def _classify(self, images: list[Tensor]) -> list[Prediction]:
        inputs = torch.stack(images)
        ranked = self.model(inputs.to(self.model.backbone.device)).softmax(1).sort(descending=True)
        predictions = []
        for scores, labels in zip(ranked.values.tolist(), ranked.indices.tolist()):
            names = [self.classes[label] for label in labels]
            predictions.append(Prediction(names[0], scores[0], dict(zip(names, scores))))
        return predictions
