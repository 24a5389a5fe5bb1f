# The light OWL-ViT model, trained without VRD's 21 novel predicates and tested on all 70.
_base_ = 'owlvit_vrd.py'

for _dataset in (*_base_.train_dataloader.dataset.datasets, _base_.val_dataloader.dataset):
    _dataset.novel_predicates = 'vrd'
_base_.test_dataloader.dataset.novel_predicates = 'vrd'
del _dataset

model = dict(task='predcls', classifier=dict(rarity_bonus=0.0))
