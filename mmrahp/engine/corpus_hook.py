"""The hook through which ``RegionGenerator`` gets the statistics of its training corpus."""

from typing import Any

from mmengine.hooks import Hook

from mmrahp.engine.checkpoint import load_strict_weights, read_weights_file
from mmrahp.registry import HOOKS


@HOOKS.register_module()
class RelationCorpusHook(Hook):
    """Loads the frozen detector, attaches the corpus, and updates the reference pairs.

    Args:
        detector_from: A checkpoint, a builtin model, or the output of tools/calibrate_detector.py.
        interval: The number of iterations between updates of the reference pairs.
    """

    def __init__(self, detector_from: str, interval: int = 50) -> None:
        self.detector_from, self.interval = detector_from, interval

    def before_train(self, runner: Any) -> None:
        model, weights = runner.unwrapped_model, read_weights_file(self.detector_from)['state_dict']
        prefixed = {
            k.removeprefix('detector.'): w for k, w in weights.items() if k.startswith('detector.')
        }
        load_strict_weights(model.detector, prefixed or weights, self.detector_from)
        model.attach_corpus(runner.train_dataloader.dataset)

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        if self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner):
            runner.unwrapped_model.update_reference_pairs()
