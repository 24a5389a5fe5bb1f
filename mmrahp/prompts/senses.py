"""Word-sense disambiguation of class names, in favor of senses that an image can show."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse, special
from sklearn.feature_extraction import DictVectorizer
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.prompts.neighbors import encode_names
from mmrahp.prompts.super_entities import read_super_entity_map
from mmrahp.prompts.wordnet import (
    Synset,
    find_noun_senses,
    get_first_lemma,
    get_hypernym_chain,
    get_sense_frequency,
)

# Weights of the evidence for a sense, as log odds. They were tuned on model-labelled senses
# of everyday, Open Images and VG150 names.
FREQUENCY_WEIGHT = 0.7
RANK_WEIGHT = 0.5
HYPONYM_WEIGHT = 0.4
SIMILARITY_WEIGHT = 4.0
CONTEXT_WEIGHT = 11.0
# By lexicographer file. The unlisted files contain abstract nouns, such as acts and ideas.
# 'Tops' contains the generic 'plant', 'animal' and 'food', whose hypernyms are uninformative.
CATEGORY_SCORES = {
    'animal': 1.0, 'artifact': 0.8, 'body': 1.0, 'food': 0.8, 'object': 0.8, 'Tops': 3.3,
    'plant': 0.0, 'person': -0.4, 'phenomenon': -0.5, 'substance': -1.0, 'location': -1.0,
    'event': -1.5, 'communication': -2.0,
}  # fmt: skip
ABSTRACT_CATEGORY_SCORE = -3.0

MAX_SENSES = 8
CONTEXT_NEIGHBOR_COUNT = 12
CONTEXT_TEMPERATURE = 0.1
ITERATION_COUNT = 3
# Nearly all senses share the hypernyms above this depth.
MIN_INFORMATIVE_DEPTH = 4


def choose_senses(names: Sequence[str], encoder: VisionLanguageEncoder) -> list[Synset | None]:
    """Return each name's sense, or None where WordNet has none.

    A sense's score combines its frequency and category, the text similarity of its hypernyms to
    the name, and the senses of the nearest other names, so that 'bat' is an animal among animals
    and a club among rackets.
    """
    candidates = [_score_candidate_senses(name) for name in names]
    name_indices = np.repeat(np.arange(len(names)), list(map(len, candidates)))
    senses = [sense for group in candidates for sense in group]
    if not senses:
        return [None] * len(names)
    spans = np.split(np.arange(len(senses)), np.flatnonzero(np.diff(name_indices)) + 1)
    name_features = encode_centered_names(names, encoder)
    similarities = (name_features[name_indices] * encode_hypernyms(senses, encoder)).sum(axis=1)
    priors = np.array([score for group in candidates for score in group.values()])
    scores = unary_scores = priors + SIMILARITY_WEIGHT * similarities
    if len(names) > 1:
        affinity = _compute_context_affinity(senses, name_indices, name_features)
        for _ in range(ITERATION_COUNT):
            probabilities = np.concatenate([special.softmax(scores[span]) for span in spans])
            scores = unary_scores + CONTEXT_WEIGHT * (affinity @ probabilities)
    chosen = {name_indices[span[0]]: senses[span[scores[span].argmax()]] for span in spans}
    return [chosen.get(index) for index in range(len(names))]


def _compute_context_affinity(
    senses: list[Synset], name_indices: np.ndarray, name_features: np.ndarray
) -> sparse.coo_matrix:
    """Affinity [senses, senses]: taxonomic similarity times the proximity of the two names."""
    neighbor_count = min(CONTEXT_NEIGHBOR_COUNT, len(name_features) - 1)
    graph = kneighbors_graph(name_features, neighbor_count, mode='distance', metric='cosine')
    graph.data = np.exp(-graph.data / CONTEXT_TEMPERATURE)
    affinity = normalize(graph, norm='l1')[name_indices][:, name_indices].tocoo()
    taxonomy = compute_taxonomy_features(senses)
    similarity = np.ravel(taxonomy[affinity.row].multiply(taxonomy[affinity.col]).sum(axis=1))
    # Squared, or the many artifacts of any vocabulary would pull each name toward one.
    affinity.data *= similarity**2
    return affinity


def _score_candidate_senses(name: str) -> dict[Synset, float]:
    """The ``MAX_SENSES`` most probable senses, scored from WordNet alone."""
    scores = {
        sense: CATEGORY_SCORES.get(_get_category(sense), ABSTRACT_CATEGORY_SCORE)
        + FREQUENCY_WEIGHT * math.log1p(get_sense_frequency(sense, name))
        + HYPONYM_WEIGHT * math.log1p(len(sense.hyponyms()))
        - RANK_WEIGHT * math.log(rank)
        for rank, sense in enumerate(find_noun_senses(name), start=1)
    }
    return dict(sorted(scores.items(), key=lambda entry: -entry[1])[:MAX_SENSES])


def _get_category(sense: Synset) -> str:
    category = sense.lexname().removeprefix('noun.')
    # WordNet classifies slang for drugs, such as 'snow' and 'glass', as artifacts.
    hypernyms = map(get_first_lemma, get_hypernym_chain(sense))
    return 'drug' if category == 'artifact' and 'drug' in hypernyms else category


def encode_centered_names(names: Sequence[str], encoder: VisionLanguageEncoder) -> np.ndarray:
    """Unit embeddings [n, d] of names, after subtracting the mean of common class names."""
    common_names = [name for group in read_super_entity_map('coarse').values() for name in group]
    mean = encode_names(common_names, encoder).mean(dim=0)
    return normalize((encode_names(names, encoder) - mean).numpy())


def encode_hypernyms(senses: Sequence[Synset], encoder: VisionLanguageEncoder) -> np.ndarray:
    """Centered embeddings [n, d] of each sense's two nearest hypernyms, as 'seat, furniture'."""
    texts = [
        ', '.join(map(get_first_lemma, list(get_hypernym_chain(sense))[1:3])) for sense in senses
    ]
    features = encode_centered_names(texts, encoder)
    # Subtract these texts' mean too, with shrinkage toward 0 for few samples.
    return normalize(features - features.sum(axis=0) / (len(features) + 10))


def compute_taxonomy_features(senses: Sequence[Synset | None]) -> sparse.csr_matrix:
    """Unit rows [n, hypernyms] whose dot product grows with the hypernyms that two senses share."""
    rows = []
    for sense in senses:
        chain = get_hypernym_chain(sense) if sense else ()
        keys = [synset.name() for synset in chain if synset.min_depth() >= MIN_INFORMATIVE_DEPTH]
        rows.append(dict.fromkeys([_get_category(sense), *keys] if sense else [], 1.0))
    return normalize(DictVectorizer().fit_transform(rows))
