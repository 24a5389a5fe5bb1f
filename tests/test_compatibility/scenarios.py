"""Programs that use only public interfaces, and run on both release 0.1.0 and the current code.

Each takes the workspace directory and returns its outputs by name. A triplet is stored as
``[subject, predicate, object, subject_box, object_box, score, predicate_score]``.
"""

import copy
import os
from functools import cache, partial
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import set_random_seed

import mmrahp
from mmrahp import SceneGraphInferencer, SceneObject
from mmrahp.engine.runner import Runner
from mmrahp.structures.jsonl import read_graphs
from tests.test_compatibility import custom_components  # noqa: F401 (registers them)
from tests.test_compatibility.stored_files import DATA_DIRECTORY, write_checkpoint

TOP_K = 20
CURRENT_CONFIG = Path(mmrahp.__file__).parents[1] / 'configs/rahp/owlvit_own.py'
RELEASE_CONFIG = DATA_DIRECTORY / 'configs/rahp/owlvit_own.py'
#: Checkpoint name -> (host, classifier, training task).
HOST_CHECKPOINTS = {
    f'{host}_{classifier}': (host, classifier, task)
    for host, classifier, task in [
        ('pe_net', 'rahp', 'sgdet'),
        ('pe_net', 'native', 'predcls'),
        ('sgtr', 'rahp', 'sgdet'),
        ('sgtr', 'fixed_prompt', 'sgdet'),
        ('vs3', 'rahp', 'sgdet'),
        ('vs3', 'native', 'sgdet'),
        ('vs3', 'closed_set', 'sgdet'),
        ('ovsgtr', 'rahp', 'sgdet'),
        ('ovsgtr', 'native', 'sgdet'),
    ]
}


class OutputRecorder(Hook):
    """Collects the outputs of training and test iterations."""

    def __init__(self):
        self.outputs = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        # Makes the iteration independent of the random numbers that building the model consumed.
        set_random_seed(runner.iter)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.outputs.append({name: float(value.detach()) for name, value in outputs.items()})

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.outputs.extend(outputs)


def select_cpu_float32():
    os.environ.update(MMRAHP_PRECISION='float32', CUDA_VISIBLE_DEVICES='')


def list_triplets(graph):
    triplets = []
    for relation in graph.relations:
        subject, target = graph.objects[relation.subject], graph.objects[relation.object]
        names = subject.label, relation.predicate, target.label
        scores = relation.score, relation.predicate_score
        triplets.append([*names, list(subject.box), list(target.box), *scores])
    return triplets


def read_input_boxes(workspace):
    return next(read_graphs(workspace / 'graphs.jsonl')).objects


def predict_with_runner(cfg, checkpoint, task, workspace):
    """Return the top triplets of a test run, without the graph constraint."""
    cfg = copy.deepcopy(cfg)
    cfg.model.task, cfg.model.vocabulary = task, None
    runner, recorder = Runner.for_testing(cfg, checkpoint), OutputRecorder()
    runner.register_hook(recorder)
    runner.test()
    [sample] = recorder.outputs
    objects, relations = sample.pred_instances, sample.pred_relations[:TOP_K]
    class_names = (workspace / 'objects.txt').read_text().splitlines()
    predicates = (workspace / 'predicates.txt').read_text().splitlines()
    labels = [class_names[label] for label in objects.labels]
    boxes = objects.bboxes.double().round(decimals=1).tolist()
    return [
        [labels[s], predicates[p], labels[o], boxes[s], boxes[o], score, predicate_score]
        for (s, o), p, score, predicate_score in zip(
            relations.pairs.tolist(),
            relations.labels.tolist(),
            relations.scores.tolist(),
            relations.predicate_scores.tolist(),
        )
    ]


def predict_from_boxes(inferencer, workspace, **options):
    boxes = read_input_boxes(workspace)
    return list_triplets(inferencer(workspace / 'portrait.png', top=TOP_K, boxes=boxes, **options))


@cache
def load_builtin(workspace, bank=None):
    """Return the builtin model's inferencer, and its features of the image."""
    inferencer = SceneGraphInferencer('owlvit_vrd', 'cpu', bank and workspace / bank)
    return inferencer, inferencer.look(workspace / 'portrait.png')


def run_builtin(workspace, bank=None, input_labels=None, **vocabulary):
    inferencer, features = load_builtin(workspace, bank)
    boxes = read_input_boxes(workspace)
    for item, label in zip(boxes, input_labels or ()):
        item.label = label
    describe = partial(inferencer.describe, features, **vocabulary)
    outputs = dict(
        sgdet=list_triplets(describe(top=TOP_K)), filtered_sgdet=list_triplets(describe())
    )
    graph = describe(top=TOP_K, boxes=boxes)
    explain = partial(inferencer.explain, features, graph, predicates=vocabulary.get('predicates'))
    explanation = [list(prompt) for index in (0, 5) for prompt in explain(index)]
    return dict(outputs, predcls=list_triplets(graph), explanation=explanation)


def run_builtin_sgcls(workspace, config):
    cfg = load_owlvit_config(config, workspace)
    return dict(sgcls=predict_with_runner(cfg, 'owlvit_vrd', 'sgcls', workspace))


def run_host(workspace, name):
    _, classifier, task = HOST_CHECKPOINTS[name]
    checkpoint = write_checkpoint(name, workspace)
    inferencer = SceneGraphInferencer(checkpoint, 'cpu')
    outputs = dict(predcls=predict_from_boxes(inferencer, workspace))
    if task == 'sgdet':
        outputs['sgdet'] = list_triplets(inferencer(workspace / 'portrait.png', top=TOP_K))
    outputs['predcls_subset'] = predict_from_boxes(inferencer, workspace, predicates='above, on')
    if classifier == 'rahp':
        cfg = Config(torch.load(checkpoint)['config'], format_python_code=False)
        outputs['sgcls'] = predict_with_runner(cfg, checkpoint, 'sgcls', workspace)
    return outputs


def run_predcls(workspace, name):
    inferencer = SceneGraphInferencer(write_checkpoint(name, workspace), 'cpu')
    return dict(predcls=predict_from_boxes(inferencer, workspace))


def run_duplicate_boxes(workspace):
    """PE-NET on two boxes of one object, which its relation NMS must not suppress here."""
    checkpoint = write_checkpoint('pe_net_native', workspace)
    boxes = [*read_input_boxes(workspace)[:3], SceneObject('hat', (155, 20, 365, 180))]
    graph = SceneGraphInferencer(checkpoint, 'cpu')(
        workspace / 'portrait.png', top=TOP_K, boxes=boxes
    )
    return dict(predcls=list_triplets(graph))


def load_owlvit_config(path, workspace, overrides=None):
    """Load ``owlvit_own.py`` with the workspace's dataset, no augmentation and no validation."""
    # Formatting the config for the log would take most of a Runner's time.
    cfg = Config.fromfile(path, format_python_code=False)
    pipeline = [dict(type='LoadPhoto'), dict(type='PackSceneGraph')]
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.batch_size = 1
        loader.dataset.update(data_root=str(workspace), ann_file='graphs.jsonl', pipeline=pipeline)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.work_dir, cfg.train_cfg.max_iters = str(workspace / 'work'), 4
    cfg.merge_from_dict(copy.deepcopy(overrides or {}))
    return cfg


def train_and_predict(cfg, workspace):
    """Return the first iteration's losses, and the last checkpoint's predictions."""
    runner, recorder = Runner.for_training(cfg), OutputRecorder()
    runner.register_hook(recorder)
    runner.train()
    inferencer = SceneGraphInferencer(Path(cfg.work_dir, f'iter_{runner.iter}.pth'), 'cpu')
    return dict(
        losses=dict(recorder.outputs[0], iteration_count=len(recorder.outputs)),
        predcls=predict_from_boxes(inferencer, workspace),
    )


def run_resume(workspace, config):
    """Resume after iteration 2 of 4."""
    cfg = load_owlvit_config(config, workspace)
    cfg.resume = str(write_checkpoint('owlvit_training', workspace))
    return train_and_predict(cfg, workspace)


def run_load_from(workspace, name='owlvit_training', config=CURRENT_CONFIG, overrides=None):
    cfg = load_owlvit_config(config, workspace, overrides)
    cfg.load_from, cfg.train_cfg.max_iters = str(write_checkpoint(name, workspace)), 2
    # AdamW's first update is the gradient's sign, which rounding decides where that is near 0.
    cfg.optim_wrapper.optimizer.eps = 1e-3
    return train_and_predict(cfg, workspace)


CUSTOM_LOSS = {'model.classifier.loss': dict(type='SmoothedFocalLoss')}
CUSTOM_CLASSIFIER = {'model.classifier': dict(_delete_=True, type='UserLinearClassifier')}
SCENARIOS = {
    'builtin_default_vocabulary': run_builtin,
    'builtin_inflected_predicates': partial(run_builtin, predicates='wears, having, holding, on'),
    'builtin_untrained_objects': partial(
        run_builtin,
        objects='admiral, naval cap, spectacles, necktie, medal, banner',
        input_labels=['admiral', 'naval cap', 'spectacles', 'necktie'],
    ),
    'builtin_prompt_bank': partial(run_builtin, bank='bank.json'),
    'builtin_sgcls': partial(run_builtin_sgcls, config=CURRENT_CONFIG),
    'builtin_sgcls_release_config': partial(run_builtin_sgcls, config=RELEASE_CONFIG),
    **{name: partial(run_host, name=name) for name in HOST_CHECKPOINTS},
    'pe_net_duplicate_boxes': run_duplicate_boxes,
    'training_free_rahp': partial(run_predcls, name='training_free_rahp'),
    'training_free_recode': partial(run_predcls, name='training_free_recode'),
    'owlvit_checkpoint': partial(run_predcls, name='owlvit_training'),
    'resume': partial(run_resume, config=CURRENT_CONFIG),
    'resume_release_config': partial(run_resume, config=RELEASE_CONFIG),
    'load_from': run_load_from,
    'custom_loss': partial(run_load_from, overrides=CUSTOM_LOSS),
    'custom_classifier': partial(
        run_load_from, name='owlvit_custom_classifier', overrides=CUSTOM_CLASSIFIER
    ),
}
