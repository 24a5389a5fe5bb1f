"""A transform that a config imports through ``custom_imports``."""

from mmengine.dist import get_rank

from mmrahp.registry import TRANSFORMS


@TRANSFORMS.register_module()
class DropRelationsOnRankOne:
    def __call__(self, results):
        if get_rank() == 1:
            results['relations'] = results['relations'][:0]
            for key in ('bboxes', 'ori_bboxes', 'labels'):
                results[key] = results[key][:1]
        return results
