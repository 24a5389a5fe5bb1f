from mmrahp.models.relation_heads.base import RelationHead, RelationInputs

__all__ = ['RelationHead', 'RelationInputs']
