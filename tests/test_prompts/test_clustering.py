import json

import pytest
from sklearn.cluster import KMeans
from sklearn.metrics.cluster import pair_confusion_matrix

from mmrahp.encoders.base import build_encoder
from mmrahp.prompts import MappingClusterer, WordNetClusterer
from mmrahp.prompts.llm import LLMClient
from mmrahp.prompts.llm_naming import rename_super_entities
from mmrahp.prompts.neighbors import encode_names
from mmrahp.prompts.senses import choose_senses
from mmrahp.prompts.wordnet import find_noun_senses, get_first_lemma, get_hypernym_chain
from mmrahp.registry import CLUSTERERS
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json
from mmrahp.utils.llm_settings import LLMSettings
from tests.test_prompts.chat_mock import ChatMock, get_last_message

# Model-labelled.
REFERENCE_CLUSTERS = {
    'bird': 'robin, hawk, heron, penguin, flamingo, goose',
    'boat': 'dinghy, catamaran, raft, trawler, cruise ship, submarine',
    'tool': 'mallet, spanner, crowbar, trowel, rake, hacksaw',
    'fruit': 'plum, apricot, pineapple, strawberries, melon, lime',
    'furniture': 'armchair, couch, cupboard, nightstand, coffee table, crib',
    'musical instrument': 'banjo, clarinet, trombone, accordion, tuba, xylophone',
    'clothing': 'blouse, vest, pajamas, hoodie, raincoat, leggings',
    'insect': 'grasshopper, ladybug, hornet, termite, cockroach, flea',
    'building': 'mosque, cottage, palace, warehouse, cathedral, cabin',
    'beverage': 'espresso, cider, smoothie, vodka, cola, champagne',
}


def get_cluster_labels(clusters, names):
    cluster_of = {name: cluster for cluster, members in clusters.items() for name in members}
    assert sum(map(len, clusters.values())) == len(names)
    return [cluster_of[name] for name in names]


def compute_pairwise_f1(ground_truth, actual):
    (_, false_positives), (false_negatives, true_positives) = pair_confusion_matrix(
        ground_truth, actual
    )
    return 2 * true_positives / (2 * true_positives + false_positives + false_negatives)


def test_wordnet_clusterer_common_names_recovers_clusters_in_any_order():
    ground_truth = {cluster: members.split(', ') for cluster, members in REFERENCE_CLUSTERS.items()}
    names = [name for members in ground_truth.values() for name in members]
    clusters = CLUSTERERS.build(dict(type='WordNetClusterer', count=10))(names)
    score = compute_pairwise_f1(
        get_cluster_labels(ground_truth, names), get_cluster_labels(clusters, names)
    )
    print(f'pairwise F1 {score:.2f}: {list(clusters)}')
    assert score >= 0.8
    assert {'bird', 'fruit', 'furniture', 'insect', 'musical instrument'} <= clusters.keys()
    assert WordNetClusterer(10)(names[::-1]) == clusters


def test_wordnet_clusterer_vg150_outperforms_plain_k_means(shared_data):
    ground_truth = read_json(shared_data / 'formats/rahp/vg_entity_to_super_10.json')
    names, expected = map(list, zip(*ground_truth['entity_to_superclass'].items()))
    features = encode_names(names, build_encoder())
    wordnet_runs = [
        get_cluster_labels(WordNetClusterer(10, seed)(names), names) for seed in range(5)
    ]
    baseline_runs = [
        KMeans(10, n_init=30, random_state=seed).fit_predict(features) for seed in range(5)
    ]
    wordnet_runs, baseline_runs = (
        [compute_pairwise_f1(expected, actual) for actual in runs]
        for runs in (wordnet_runs, baseline_runs)
    )
    wordnet_f1, baseline_f1 = sum(wordnet_runs) / 5, sum(baseline_runs) / 5
    print(f'pairwise F1: WordNet {wordnet_f1:.2f}, plain K-means {baseline_f1:.2f}')
    assert min(wordnet_runs) > max(baseline_runs)


@pytest.mark.parametrize(
    ('names', 'hypernym'),
    [
        ('bat, owl, fox, mouse', 'mammal'),
        ('bat, ball, racket, glove', 'instrumentality'),  # a club or a cricket bat
        ('trunk, branch, leaf, root', 'plant part'),
        ('trunk, suitcase, backpack, bag', 'baggage'),
        ('glass, cup, table, window', 'container'),
        ('plant, vase, table, building', 'organism'),
    ],
)
def test_choose_senses_ambiguous_name_follows_context(names, hypernym):
    sense = choose_senses(names.split(', '), build_encoder())[0]
    assert hypernym in map(get_first_lemma, get_hypernym_chain(sense))


@pytest.mark.parametrize(
    ('name', 'sense'),
    [
        ('Geese', 'goose.n.01'),
        ('red fire_trucks', 'fire_engine.n.01'),
        ('skate board', 'skateboard.n.01'),
        ('pitcher (container)', 'pitcher.n.02'),
        ('bottle of water', 'bottle.n.01'),
    ],
)
def test_find_noun_senses_plurals_and_phrases_are_found(name, sense):
    assert sense in [actual.name() for actual in find_noun_senses(name)]


@pytest.mark.parametrize(
    ('names', 'count'),
    [
        (['cat'], 1),
        (['xqzt', 'blorf', '猫'], 2),
        (['t-shirt', 't - shirt', 'sofa', 'couch'], 3),
        (['cat', 'dog'], 1),
        (['dog', 'dogs', 'animal', 'Pikachu', 'hot dog', '(?)'], 3),
    ],
)
def test_wordnet_clusterer_unusual_names_gives_requested_count(names, count):
    clusters = WordNetClusterer(count)(names)
    assert len(set(get_cluster_labels(clusters, names))) == len(clusters) == count


@pytest.mark.parametrize('count', [0, 3])
def test_wordnet_clusterer_count_out_of_range_is_rejected(count):
    with pytest.raises(InputError, match='from 1 to 2'):
        WordNetClusterer(count)(['cat', 'Cat', 'dog'])


def test_wordnet_clusterer_singleton_is_named_after_member():
    assert WordNetClusterer(2)(['cat', 'Oak']) == {'cat': ['cat'], 'oak': ['Oak']}
    assert WordNetClusterer(2)(['cat', 'dog', 'bus'])['bus'] == ['bus']


def test_mapping_clusterer_unlisted_names_are_assigned():
    clusters = MappingClusterer('vg30')(['Dog', 'puppy', 'sandal', 'boot'])
    assert clusters == {'pets': ['Dog', 'puppy'], 'footwear': ['sandal', 'boot']}


def test_rename_super_entities_conflicting_names_stay_unique():
    candidates = {'cat': ['Pet', 'feline'], 'dog': ['pet', 'cat', 'd', 'canine'], 'oak': ['pet']}

    def respond(request):
        return json.dumps(
            {'names': candidates.get(get_last_message(request), ['far too long a name'])}
        )

    clusters = {'a': ['cat'], 'b': ['dog'], 'c': ['oak'], 'd': ['car']}
    with ChatMock(respond) as server:
        renamed, failures = rename_super_entities(
            clusters, LLMClient(LLMSettings('tiny', server.url))
        )
    assert renamed == {'pet': ['cat'], 'canine': ['dog'], 'c': ['oak'], 'd': ['car']}
    assert list(failures) == ['d']
