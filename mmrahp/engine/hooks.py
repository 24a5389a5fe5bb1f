"""Hooks that give the hosts the training set's statistics, and a teacher."""

from typing import Any

from mmengine.hooks import Hook

from mmrahp.engine.checkpoint import read_weights_file
from mmrahp.engine.leakage import validate_novel_names
from mmrahp.models.classifiers.frequency import FrequencyBiasClassifier, count_label_pairs
from mmrahp.registry import HOOKS


@HOOKS.register_module()
class FrequencyBiasHook(Hook):
    """Counts the training set for a frequency bias, unless a checkpoint has filled it."""

    def before_train(self, runner: Any) -> None:
        classifier = runner.unwrapped_model.classifier
        if isinstance(classifier, FrequencyBiasClassifier) and not classifier.table.any():
            classifier.set_counts(count_label_pairs(runner.train_dataloader.dataset))


@HOOKS.register_module()
class TeacherHook(Hook):
    """Gives OvSGTR the checkpoint that the config names as ``teacher``."""

    def before_train(self, runner: Any) -> None:
        if path := runner.cfg.get('teacher'):
            checkpoint = read_weights_file(path)
            validate_novel_names(checkpoint, runner.cfg.model.vocabulary, path)
            runner.unwrapped_model.set_teacher(checkpoint['state_dict'], path)
        else:
            runner.logger.info('The config names no teacher, so knowledge retention is off.')
