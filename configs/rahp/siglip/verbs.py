# siglip_corpus without six of V-COCO's verbs, in any inflection or source.
_base_ = '../siglip_corpus.py'

train_dataloader = dict(
    dataset=dict(novel_predicates=['carry', 'catch', 'throw', 'kick', 'read', 'talk'])
)
train_cfg = dict(max_iters=1000)
