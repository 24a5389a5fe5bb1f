"""Open-vocabulary scene graphs on MMEngine."""

from importlib import import_module
from typing import Any

__version__ = '0.1.0'

# Imported on first use, so that `import mmrahp` does not load torch.
_EXPORTS = {
    'ImageIndex': 'mmrahp.apis.search',
    'InputError': 'mmrahp.utils.errors',
    'Relation': 'mmrahp.structures.graph',
    'SceneGraph': 'mmrahp.structures.graph',
    'SceneGraphInferencer': 'mmrahp.apis.inferencer',
    'SceneObject': 'mmrahp.structures.graph',
    'build_index': 'mmrahp.apis.search',
    'filter_graph': 'mmrahp.apis.filtering',
    'find_events': 'mmrahp.apis.video.events',
    'predict_video': 'mmrahp.apis.video.inference',
    'read_graphs': 'mmrahp.structures.jsonl',
    'score_triplets': 'mmrahp.apis.search',
    'search_images': 'mmrahp.apis.search',
    'write_csv': 'mmrahp.structures.output_formats',
    'write_graphml': 'mmrahp.structures.output_formats',
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(import_module(_EXPORTS[name]), name)
