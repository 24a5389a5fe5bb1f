"""Super entities from WordNet, CLIP and K-means (RAHP, Appendix B.1)."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.prompts.senses import (
    choose_senses,
    compute_taxonomy_features,
    encode_centered_names,
    encode_hypernyms,
)
from mmrahp.prompts.super_entities import SuperEntityMap
from mmrahp.prompts.wordnet import Synset
from mmrahp.prompts.wordnet_naming import name_clusters
from mmrahp.structures.vocabulary import normalize_name

# Relative to the name's own text embedding, whose weight is 1.
HYPERNYM_WEIGHT = 0.5
TAXONOMY_WEIGHT = 0.7
# Siblings are similar under a deep hypernym ('headdress'), but not a shallow one ('structure').
MIN_SIBLING_PARENT_DEPTH = 8
COMPONENTS_PER_CLUSTER = 3
K_MEANS_RESTARTS = 30


def cluster_names(
    names: Sequence[str], count: int, seed: int, encoder: VisionLanguageEncoder
) -> SuperEntityMap:
    """Split distinct names into ``count`` named clusters, independently of their order."""
    sorted_names = sorted(names)
    if count == len(sorted_names):
        return {normalize_name(name): [name] for name in sorted_names}
    senses = choose_senses(sorted_names, encoder)
    features = _compute_features(sorted_names, senses, count, encoder)
    group_ids = _group_siblings(senses, count)
    sizes = np.bincount(group_ids)
    centroids = np.stack([features[group_ids == i].mean(axis=0) for i in range(len(sizes))])
    labels = _run_k_means(centroids, sizes, count, seed)[group_ids]

    clusters = []
    for label in range(count):
        indices = np.flatnonzero(labels == label)
        order = np.argsort(-features[indices] @ features[indices].mean(axis=0), kind='stable')
        clusters.append([sorted_names[index] for index in indices[order]])
    cluster_labels = name_clusters(clusters, dict(zip(sorted_names, senses)), encoder)
    return {name: sorted(cluster) for name, cluster in sorted(zip(cluster_labels, clusters))}


def _compute_features(
    names: Sequence[str],
    senses: Sequence[Synset | None],
    count: int,
    encoder: VisionLanguageEncoder,
) -> np.ndarray:
    """Unit features [n, k] that combine each name's text embedding and its WordNet hypernyms."""
    name_features = encode_centered_names(names, encoder)
    known_senses = [sense for sense in senses if sense]
    if not known_senses or len(names) < 3:
        return name_features
    hypernym_features = np.zeros_like(name_features)
    has_sense = [sense is not None for sense in senses]
    hypernym_features[has_sense] = HYPERNYM_WEIGHT * encode_hypernyms(known_senses, encoder)
    taxonomy_features = TAXONOMY_WEIGHT * compute_taxonomy_features(senses)
    concatenated = sparse.hstack([name_features, hypernym_features, taxonomy_features])
    # Low-variance components describe single names, and are noise for K-means.
    component_count = min(COMPONENTS_PER_CLUSTER * count, min(concatenated.shape) - 1)
    pca = PCA(component_count, svd_solver='arpack', random_state=0)
    return normalize(pca.fit_transform(concatenated))


def _group_siblings(senses: Sequence[Synset | None], count: int) -> np.ndarray:
    """Group ids [n] of synonyms and close siblings. K-means treats a group as one point."""
    keys: list[object] = []
    for index, sense in enumerate(senses):
        parent = min(sense.hypernyms(), default=None) if sense else None
        keys.append(
            parent if parent and parent.min_depth() >= MIN_SIBLING_PARENT_DEPTH else sense or index
        )
    group_ids = {key: group_id for group_id, key in enumerate(dict.fromkeys(keys))}
    if len(group_ids) < count:
        return np.arange(len(senses))
    return np.array([group_ids[key] for key in keys])


def _run_k_means(points: np.ndarray, weights: np.ndarray, count: int, seed: int) -> np.ndarray:
    with warnings.catch_warnings(action='ignore', category=ConvergenceWarning):
        model = KMeans(count, n_init=K_MEANS_RESTARTS, random_state=seed)
        labels = model.fit_predict(points, sample_weight=weights)
    # Duplicate points, such as two spellings with the same tokens, can leave a cluster empty.
    for label in sorted(set(range(count)) - set(labels)):
        labels[np.flatnonzero(labels == np.bincount(labels).argmax())[-1]] = label
    return labels
