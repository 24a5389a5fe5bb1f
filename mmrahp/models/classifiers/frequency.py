"""Classifiers that use the training set's predicate frequencies for each pair of labels."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmrahp.models.classifiers.base import PairBatch, PredicateClassifier, PredicateOutput
from mmrahp.models.classifiers.linear import LinearClassifier
from mmrahp.registry import CLASSIFIERS, DATASETS
from mmrahp.structures.vocabulary import Vocabulary


def count_label_pairs(dataset: Any) -> Tensor:
    """Counts [subject's label, object's label, predicate], with unrelated pairs as the last."""
    vocabulary = Vocabulary.from_dict(dataset.metainfo['vocabulary'])
    object_count = len(vocabulary.objects)
    counts = np.zeros((object_count, object_count, len(vocabulary.predicates) + 1))
    for data_info in map(dataset.get_data_info, range(len(dataset))):
        labels, (subjects, objects, predicates) = data_info['labels'], data_info['relations'].T
        np.add.at(counts, (labels[subjects], labels[objects], predicates), 1)
        is_unrelated = ~np.eye(len(labels), dtype=bool)
        is_unrelated[subjects, objects] = False
        np.add.at(counts, (*labels[np.argwhere(is_unrelated).T], -1), 1)
    return torch.from_numpy(counts).float()


@CLASSIFIERS.register_module()
class FrequencyClassifier(PredicateClassifier):
    """The baseline that ignores the image (Zellers et al., 2018).

    Args:
        dataset: The config of the dataset to count on.
        smoothing: Each label pair gets this many extra counts, with the overall distribution.
    """

    def __init__(
        self, in_channels: int, vocabulary: Vocabulary, dataset: dict, smoothing: float = 1.0
    ) -> None:
        super().__init__(vocabulary, dict(type='CrossEntropyLoss'))
        counts = count_label_pairs(DATASETS.build(dataset))
        self.table = (counts + smoothing * counts.sum(dim=(0, 1)) / counts.sum()).log()

    def forward(self, pairs: PairBatch) -> PredicateOutput:
        if pairs.labels is None:
            raise ValueError('FrequencyClassifier needs pairs.labels')
        return PredicateOutput(self.table.to(pairs.labels.device)[pairs.labels.unbind(1)])


@CLASSIFIERS.register_module()
class FrequencyBiasClassifier(LinearClassifier):
    """The closed-set classifier of VS3 and OvSGTR: linear, plus a table over both labels.

    ``FrequencyBiasHook`` initializes the table from the training set's log frequencies.
    """

    def __init__(self, in_channels: int, vocabulary: Vocabulary) -> None:
        super().__init__(in_channels, vocabulary)
        size = (len(vocabulary.objects), len(vocabulary.objects), self.base_count + 1)
        self.table = nn.Parameter(torch.zeros(size))

    def set_counts(self, counts: Tensor) -> None:
        """``counts`` is [objects, objects, predicates + 1], with unrelated pairs last."""
        counts = counts[..., [*self.vocabulary.base_predicate_ids, -1]]
        self.table.data.copy_((F.normalize(counts, p=1, dim=2) + 1e-3).log())

    def compute_base_logits(self, pairs: PairBatch) -> Tensor:
        if pairs.labels is None:
            raise ValueError('FrequencyBiasClassifier needs pairs.labels')
        # The detector may have been given other names; those that the table lacks get no bias.
        vocabulary = pairs.vocabulary.names if pairs.vocabulary else self.vocabulary
        class_ids = [self.vocabulary.object_ids.get(key, -1) for key in vocabulary.object_ids]
        labels = pairs.labels.new_tensor(class_ids)[pairs.labels]
        bias = self.table[labels[:, 0], labels[:, 1]] * (labels >= 0).all(dim=1, keepdim=True)
        return super().compute_base_logits(pairs) + bias
