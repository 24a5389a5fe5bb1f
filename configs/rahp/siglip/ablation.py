# The paper's Table 4 on siglip_corpus without VRD's novel predicates, for tools/sweep.py.
_base_ = ['novel.py', '../../_base_/prompt_ablation.py']

train_cfg = dict(max_iters=400)
