"""The first stage of an indexed search: a query's approximate score from each image's summary."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.apis.search.scoring import QueryScorer
from mmrahp.apis.search.summaries import LOGIT_STEP, OBJECT_COUNT, Summarizer
from mmrahp.models.classifiers import PairBatch
from mmrahp.structures.vocabulary import normalize_name

# The classifier is linearized around this many stored pairs.
LINEARIZATION_PAIR_COUNT = 128
# A pair that its summary omits gets this ratio of the mean probability of the stored matches.
OMITTED_PAIR_RATIO = 0.5
# The logit of a name that the summaries lack is otherwise underestimated by about this.
OTHER_NAME_OFFSET = 1.0


@torch.no_grad()
def estimate_scores(
    scorer: QueryScorer, summarizer: Summarizer, chunks: Iterable[np.ndarray], count: int
) -> Tensor:
    """Estimate the score [images] of ``scorer`` from chunks of summary records.

    An estimate that is not among the best ``count`` may be lower than it would otherwise be.
    """
    subjects, targets = (_ObjectEstimator(scorer, summarizer, label) for label in scorer.role_ids)
    predicates: _PredicateEstimator | None = None
    stored_scores, omitted_scores = [torch.zeros(0)], [torch.zeros(0)]
    top_scores = torch.zeros(count)
    probability_sum, weight_sum = 0.0, 1e-30
    for records in chunks:
        pairs = _read_field(records, 'pairs').long()
        # The subject and the object [n, M * 2] of both directions of each pair.
        subject_ids, target_ids = pairs.flatten(1), pairs.flip(2).flatten(1)
        products = subjects.estimate_scores(records)[:, :, None]
        products = (products * targets.estimate_scores(records)[:, None]).flatten(1)
        indices = subject_ids * OBJECT_COUNT + target_ids
        bounds = products.gather(1, indices).view_as(pairs)
        # A pair's score is at most the product of its objects', so most need no probability.
        mask = bounds.amax(dim=2) > top_scores[-1]
        if scorer.query.predicate is None:
            probabilities = _read_field(records, 'probabilities')[mask]
        else:
            predicates = predicates or _PredicateEstimator(scorer, records)
            labels = (
                estimator.get_labels(records).gather(1, ids).view_as(pairs)[mask]
                for estimator, ids in ((subjects, subject_ids), (targets, target_ids))
            )
            probabilities = predicates.estimate_probabilities(records, mask.numpy(), *labels)
        scores = torch.zeros_like(bounds).index_put_((mask,), bounds[mask] * probabilities)
        stored_scores.append(scores.amax(dim=(1, 2)))
        top_scores = torch.cat([top_scores, stored_scores[-1]]).topk(count).values
        products[:, :: OBJECT_COUNT + 1] = 0  # An object has no relation with itself.
        omitted_scores.append(products.scatter_(1, indices, 0).amax(dim=1))
        weights = bounds[mask].square()
        probability_sum += float((weights * probabilities).sum())
        weight_sum += float(weights.sum())
    omitted_probability = OMITTED_PAIR_RATIO * probability_sum / weight_sum
    return torch.cat(stored_scores).maximum(omitted_probability * torch.cat(omitted_scores))


class _ObjectEstimator:
    """Estimates the detector's score of one name, or of the wildcard, for the stored objects.

    A name that the summaries lack has its pretrained logit, plus the calibration of its nearest
    stored name, weighted by their similarity.
    """

    def __init__(self, scorer: QueryScorer, summarizer: Summarizer, label: int | None) -> None:
        self._label = label
        self._row, self._weight, self._direction = -1, 1.0, None
        if label is None:
            return
        name = scorer.vocabulary.names.objects[label]
        if (row := summarizer.names.object_ids.get(normalize_name(name))) is not None:
            self._row = row
            return
        vector = scorer.vocabulary.queries.vectors[label].cpu()
        stored_vectors = summarizer.queries.vectors.cpu()
        center = stored_vectors.mean(dim=0)
        cosines = F.cosine_similarity(stored_vectors - center, vector - center)
        self._row, self._weight = int(cosines.argmax()), float(cosines.max().clamp(min=0)) ** 2
        self._direction = vector - self._weight * stored_vectors[self._row]

    def estimate_scores(self, records: np.ndarray) -> Tensor:
        """[n, K]."""
        logits = self._weight * LOGIT_STEP * _read_field(records, 'logits')[:, self._row]
        if self._direction is not None:
            logits += _multiply_field(records, 'embeddings', self._direction[None])[..., 0]
            logits += (1 - self._weight) * _read_field(records, 'shifts') + OTHER_NAME_OFFSET
        return logits.sigmoid()

    def get_labels(self, records: np.ndarray) -> Tensor:
        """The id [n, K] in the query's vocabulary that each object would have in this role."""
        labels = _read_field(records, 'labels').long()
        return labels if self._label is None else labels.fill_(self._label)


class _PredicateEstimator:
    """The classifier's logit as a linear function of a pair's features, for each super pair.

    The weights are its mean gradient on stored pairs. The classifier is linear but for its
    selection of region prompts, and the linear function is much faster.
    """

    def __init__(self, scorer: QueryScorer, records: np.ndarray) -> None:
        super_entities = scorer.vocabulary.prompts.super_pairs[1].cpu().numpy()
        _, first_ids, group_ids = np.unique(super_entities, return_index=True, return_inverse=True)
        # One label stands for each super entity.
        examples, self._groups = torch.from_numpy(first_ids), torch.from_numpy(group_ids)
        self._group_count = len(examples)
        # The best pair of each image comes first.
        features = _decode_field(records, 'features')[:, :, 0].transpose(0, 1).flatten(0, 1)
        unions = _decode_field(records, 'unions').transpose(0, 1).flatten(0, 1)
        samples = [values[:LINEARIZATION_PAIR_COUNT] for values in (features, unions)]
        with torch.inference_mode(False), torch.enable_grad():
            labels = torch.cartesian_prod(examples, examples)
            inputs = [values.repeat(len(labels), 1).requires_grad_() for values in samples]
            logits = _classify_pairs(scorer, labels.repeat_interleave(len(samples[0]), 0), *inputs)
            gradients = torch.autograd.grad(logits.sum(), inputs)
        self._weights = [g.unflatten(0, (len(labels), -1)).mean(dim=1) for g in gradients]
        self._biases = logits.detach().view(len(labels), -1).mean(dim=1)
        for values, weights in zip(samples, self._weights):
            self._biases -= weights @ values.mean(dim=0)
        # The classifier may also compare the predicate with the object's own name.
        labels = F.pad(torch.arange(len(group_ids))[:, None], (1, 0))
        logits = _classify_pairs(scorer, labels, *(s[:1].expand(len(labels), -1) for s in samples))
        self._object_offsets = logits - logits[examples[self._groups]]

    def estimate_probabilities(
        self, records: np.ndarray, mask: np.ndarray, subject_labels: Tensor, object_labels: Tensor
    ) -> Tensor:
        """For the r pairs in ``mask`` [n, M]. The labels and the result are [r, 2]."""
        logits = _multiply_field(records, 'features', self._weights[0], mask) + self._biases
        logits += _multiply_field(records, 'unions', self._weights[1], mask)[:, None]
        columns = self._groups[subject_labels] * self._group_count + self._groups[object_labels]
        logits = logits.gather(2, columns[..., None])[..., 0]
        return (logits + self._object_offsets[object_labels]).sigmoid()


def _classify_pairs(
    scorer: QueryScorer, labels: Tensor, features: Tensor, unions: Tensor
) -> Tensor:
    """The logits [n] of the query's predicate. The arguments and the result are on the CPU."""
    device = scorer.model.encoder.device
    batch = PairBatch(
        features.to(device),
        labels.to(device),
        union=unions.to(device),
        vocabulary=scorer.vocabulary,
    )
    return scorer.model.classifier.predict(batch).logits[:, 0].cpu()


def _read_field(records: np.ndarray, name: str) -> Tensor:
    return torch.from_numpy(records[name])


def _decode_field(records: np.ndarray, name: str) -> Tensor:
    return _read_field(records, name) * _read_field(records, f'{name}_steps')[..., None]


def _multiply_field(records: np.ndarray, name: str, weights: Tensor, mask: Any = ...) -> Tensor:
    """``F.linear(_decode_field(records, name)[mask], weights)``, but three times faster."""
    codes, steps = (torch.from_numpy(records[key][mask]) for key in (name, f'{name}_steps'))
    products = weights @ codes.float().flatten(0, -2).T
    return (products.view(len(weights), *steps.shape) * steps).movedim(0, -1)
