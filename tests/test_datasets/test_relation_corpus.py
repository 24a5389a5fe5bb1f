import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmrahp import InputError
from mmrahp.datasets.relation_corpus import UNKNOWN, RelationCorpus

PREDICATES = ['left of', 'right of', 'riding', 'kicking']
SOURCES = dict(
    complete=dict(ann_file='graphs.jsonl', batch_size=400, exhaustive=True),
    partial=dict(ann_file='graphs.jsonl', batch_size=8),
    text=dict(ann_file='text.csv', batch_size=2000),
)


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp('corpus')
    boxes = dict(person=[0, 0, 20, 50], horse=[30, 0, 60, 50], ball=[80, 0, 100, 10])
    graph = dict(image='a.jpg', width=100, height=50)
    graph['objects'] = [dict(label=label, box=box) for label, box in boxes.items()]
    triplets = [(0, 'left of', 1), (2, 'right of', 1), (0, 'kicking', 2)]
    graph['relations'] = [dict(subject=s, predicate=p, object=o) for s, p, o in triplets]
    graph['negative_relations'] = [dict(subject=0, predicate='riding', object=1)]
    lines = [graph, dict(graph, labels_only=True)]
    (root / 'graphs.jsonl').write_text(''.join(json.dumps(line) + '\n' for line in lines))
    rows = ['subject,predicate,object,count', 'person,riding,horse,100', 'person,kicking,ball,1']
    (root / 'text.csv').write_text('\n'.join(rows))
    (root / 'objects.txt').write_text('person\nhorse\nball\nwoman\n')
    (root / 'predicates.txt').write_text('\n'.join(PREDICATES))
    return root


def test_tables_missing_label_depends_on_source(root):
    corpus = RelationCorpus(str(root), SOURCES)
    complete, partial = corpus.tables['complete'], corpus.tables['partial']
    assert (len(complete.labels), len(partial.labels)) == (12, 6)
    assert complete.targets[0].tolist() == [1, 0, 0, 0]
    assert partial.targets[0].tolist() == [1, UNKNOWN, 0, UNKNOWN]
    # The image has three boxes, then the unions; its labels-only copy has no rows.
    assert complete.rows[[0, 2, 6]].tolist() == [[0, 1, 3], [1, 0, 3], [-1, -1, -1]]


def test_tables_contrastive_source_has_listed_pairs_and_all_predicates(root):
    source = dict(ann_file='graphs.jsonl', batch_size=1, contrastive=True)
    targets = RelationCorpus(str(root), dict(grounded=source)).tables['grounded'].targets
    assert targets.tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]] * 2


def test_tables_novel_predicate_is_neither_positive_nor_negative(root):
    corpus = RelationCorpus(str(root), SOURCES, novel_predicates=['kicks'])
    for name, table in corpus.tables.items():
        assert 3 not in corpus.columns[name] and [0, 2] not in table.labels.tolist()


@given(st.integers(0, 99_999))
def test_getitem_flip_keeps_left_and_right_true(root, index):
    table = RelationCorpus(str(root), SOURCES, box_jitter=0)[index]['inputs']['complete']
    is_left = table.boxes[:, 0, 0] < table.boxes[:, 1, 0]
    left, right = table.targets[:, 0] == 1, table.targets[:, 1] == 1
    assert left.any() and right.any() and is_left[left].all() and not is_left[right].any()


def test_getitem_follows_counts_and_synonyms(root):
    corpus = RelationCorpus(str(root), SOURCES, synonyms=dict(person=['woman']))
    tables = corpus[0]['inputs']
    assert (tables['text'].labels[:, 1] == 2).float().mean() == pytest.approx(1 / 26, abs=0.015)
    labels = tables['complete'].labels
    assert (labels == 3).sum() / ((labels == 0) | (labels == 3)).sum() == pytest.approx(
        0.3, abs=0.1
    )
    assert torch.equal(corpus[0]['inputs']['complete'].boxes, tables['complete'].boxes)


def test_tables_unlisted_name_is_reported(root):
    (root / 'other.csv').write_text('subject,predicate,object,count\nzebra,riding,horse,1\n')
    with pytest.raises(InputError, match=r"other\.csv: 'zebra' is not in objects\.txt"):
        assert RelationCorpus(str(root), dict(text=dict(ann_file='other.csv', batch_size=1))).tables
