"""Ranking images by a triplet, which implements `mmrahp index` and `mmrahp search`."""

from mmrahp.apis.search.index import ImageIndex
from mmrahp.apis.search.indexing import IndexReport, build_index
from mmrahp.apis.search.query import Query
from mmrahp.apis.search.ranking import search_images
from mmrahp.apis.search.triplets import score_triplets

__all__ = ['ImageIndex', 'IndexReport', 'Query', 'build_index', 'score_triplets', 'search_images']
