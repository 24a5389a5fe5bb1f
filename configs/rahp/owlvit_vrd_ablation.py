# The paper's Table 4 on `owlvit_vrd`, in short runs, for tools/sweep.py.
_base_ = ['owlvit_vrd_novel.py', '../_base_/prompt_ablation.py']

train_cfg = dict(max_iters=300)
val_dataloader = val_evaluator = val_cfg = None
