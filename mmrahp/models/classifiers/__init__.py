from mmrahp.models.classifiers.base import PairBatch, PredicateClassifier, PredicateOutput
from mmrahp.models.classifiers.linear import LinearClassifier
from mmrahp.models.classifiers.prompt import FixedPromptClassifier, PromptClassifier
from mmrahp.models.classifiers.rahp import RAHPClassifier, TransferClassifier

__all__ = [
    'FixedPromptClassifier',
    'LinearClassifier',
    'PairBatch',
    'PredicateClassifier',
    'PredicateOutput',
    'PromptClassifier',
    'RAHPClassifier',
    'TransferClassifier',
]
