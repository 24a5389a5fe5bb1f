from mmrahp.models.losses.distillation import DistillationLoss
from mmrahp.models.losses.predicate import CrossEntropyLoss, FocalLoss, PredicateLoss

__all__ = ['CrossEntropyLoss', 'DistillationLoss', 'FocalLoss', 'PredicateLoss']
