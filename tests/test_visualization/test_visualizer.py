import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from PIL import Image

from mmrahp import InputError
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.visualization.visualizer import SceneGraphVisualizer

VOCABULARY = Vocabulary(['cup', 'table', 'wall'], ['on', 'near'], novel_predicates=['near'])
BOXES = [[10.0, 10, 30, 30], [0, 30, 80, 60], [0, 0, 80, 30]]


@pytest.fixture
def sample():
    """The ground truth of an image at half size, and a prediction with one more object."""
    metainfo = dict(ori_shape=(60, 80), img_shape=(30, 40), ori_bboxes=np.array(BOXES[:2]))
    return SceneGraphSample(
        metainfo=metainfo,
        gt_instances=InstanceData(bboxes=torch.tensor(BOXES[:2]) / 2, labels=torch.arange(2)),
        gt_relations=InstanceData(pairs=torch.tensor([[0, 1]]), labels=torch.tensor([0])),
        pred_instances=InstanceData(bboxes=torch.tensor(BOXES), labels=torch.arange(3)),
        pred_relations=InstanceData(
            pairs=torch.tensor([[1, 2], [1, 2], [0, 1]]),
            labels=torch.tensor([1, 0, 0]),
            scores=torch.tensor([0.9, 0.8, 0.1]),
        ),
    )


@pytest.fixture
def get_drawn_graphs(monkeypatch):
    def draw(sample, max_pred_relations=10, **options):
        drawn = {}

        def record_graphs(image, graphs, max_relations):
            drawn.update(graphs)
            return Image.new('RGB', (1, 1))

        monkeypatch.setattr('mmrahp.visualization.visualizer.draw_columns', record_graphs)
        visualizer = SceneGraphVisualizer(max_pred_relations=max_pred_relations)
        visualizer.dataset_meta = {'vocabulary': VOCABULARY.to_dict()}
        visualizer.add_datasample('sample', None, sample, **options)
        return drawn

    return draw


def test_add_datasample_prediction_follows_graph_constraint(sample, get_drawn_graphs):
    ground_truth, prediction = get_drawn_graphs(sample).values()
    assert (ground_truth.width, list(ground_truth.objects[0].box)) == (80, BOXES[0])
    assert ground_truth.triplets() == [('cup', 'on', 'table')]
    assert prediction.triplets() == [('table', 'near', 'wall'), ('cup', 'on', 'table')]
    assert [relation.novel for relation in prediction.relations] == [True, False]


@pytest.mark.parametrize('options', [dict(pred_score_thr=0.5), dict(max_pred_relations=1)])
def test_add_datasample_limit_drops_relations_and_their_objects(sample, get_drawn_graphs, options):
    [prediction] = get_drawn_graphs(sample, draw_gt=False, **options).values()
    assert prediction.triplets() == [('table', 'near', 'wall')]
    assert [list(item.box) for item in prediction.objects] == BOXES[1:]


def test_add_datasample_without_prediction_uses_pipeline_coordinates(sample, get_drawn_graphs):
    del sample.pred_instances
    [ground_truth] = get_drawn_graphs(sample).values()
    assert (ground_truth.width, ground_truth.objects[0].box) == (40, (5, 5, 15, 15))
    with pytest.raises(InputError, match='nothing to draw with draw_gt=False'):
        get_drawn_graphs(sample, draw_gt=False)


def test_add_datasample_detector_output_draws_objects(sample, get_drawn_graphs):
    del sample.pred_relations
    prediction = get_drawn_graphs(sample)['Prediction']
    assert (len(prediction.objects), prediction.relations) == (3, [])
