"""Naming clusters of objects from WordNet, for users without an LLM."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.prompts.senses import encode_centered_names
from mmrahp.prompts.wordnet import Synset, get_first_lemma, get_hypernym_chain
from mmrahp.structures.vocabulary import normalize_name

# The name goes into prompts, so text similarity decides between 'device' and 'musical instrument'.
SIMILARITY_WEIGHT = 0.7
MAX_CANDIDATES = 10
# WordNet's technical terms make poor prompts, so they are replaced or excluded.
_COMMON_SYNONYMS = {
    'angiosperm': 'flowering plant',
    'artifact': 'object',
    'conveyance': 'vehicle',
    'edible fruit': 'fruit',
    'external body part': 'body part',
    'fluid': 'liquid',
    'geological formation': 'landform',
    'instrumentality': 'equipment',
    'nutriment': 'food',
    'organism': 'living thing',
    'placental': 'mammal',
    'teleost fish': 'fish',
    'ungulate': 'hoofed animal',
    'vascular plant': 'plant',
    'vertebrate': 'animal',
}
_EXCLUDED_WORDS = {
    'abstraction', 'article', 'causal agent', 'chordate', 'commodity', 'consumer goods',
    'covering', 'creation', 'entity', 'matter', 'part', 'physical entity', 'solid',
    'spermatophyte', 'thing', 'whole',
}  # fmt: skip


def name_clusters(
    clusters: Sequence[Sequence[str]],
    senses: dict[str, Synset | None],
    encoder: VisionLanguageEncoder,
) -> list[str]:
    """Give each cluster a unique name: the hypernym with the best F-score and text similarity.

    Args:
        clusters: Class names, the most typical first. The first names a cluster whose members
            share no hypernym, such as a singleton.
    """
    chains = {name: get_hypernym_chain(sense) if sense else () for name, sense in senses.items()}
    hypernym_counts = [Counter(h for name in cluster for h in chains[name]) for cluster in clusters]
    total_counts = sum(hypernym_counts, Counter())
    candidates = []
    for index, (cluster, counts) in enumerate(zip(clusters, hypernym_counts)):
        # The F-score of each hypernym, as a predictor of cluster membership.
        f_scores = [
            (2 * count / (len(cluster) + total_counts[hypernym]), word)
            for hypernym, count in counts.items()
            if (word := _get_display_name(hypernym)) and count >= 2
        ]
        f_scores = sorted(f_scores, reverse=True)[:MAX_CANDIDATES]
        features = encode_centered_names([*cluster, *(word for _, word in f_scores)], encoder)
        centroid = features[: len(cluster)].mean(axis=0)
        similarities = features[len(cluster) :] @ centroid / np.linalg.norm(centroid)
        candidates += [
            (-f_score - SIMILARITY_WEIGHT * similarity, index, word)
            for (f_score, word), similarity in zip(f_scores, similarities)
        ]
    # A cluster named after a member of another cluster would make that name ambiguous.
    cluster_index_of = {
        normalize_name(name): index for index, cluster in enumerate(clusters) for name in cluster
    }
    cluster_names: dict[int, str] = {}
    for _, index, word in sorted(candidates):
        if index not in cluster_names and cluster_index_of.setdefault(word, index) == index:
            cluster_names[index] = word
    return [cluster_names.get(i, normalize_name(cluster[0])) for i, cluster in enumerate(clusters)]


def _get_display_name(hypernym: Synset) -> str | None:
    if hypernym.name() == 'vessel.n.02':  # 'vessel' also means a container.
        return 'watercraft'
    word = get_first_lemma(hypernym)
    return None if word in _EXCLUDED_WORDS else _COMMON_SYNONYMS.get(word, word)
