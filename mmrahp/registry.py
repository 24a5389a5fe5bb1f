"""The registries from which configs build their components."""

import inspect
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine import registry as root

_REGISTRATION = re.compile(r'^@\w+\.register_module\(\)\n(?:@.+\n)*class (\w+)', re.MULTILINE)


@cache
def _find_components(package: str) -> dict[str, str]:
    """Map each class that ``package`` registers to its module, without importing any."""
    base = Path(__file__).parents[1]
    return {
        name: '.'.join(path.relative_to(base).with_suffix('').parts)
        for path in base.joinpath(*package.split('.')).rglob('*.py')
        for name in _REGISTRATION.findall(path.read_text('utf-8'))
    }


class Registry(root.Registry):
    """An MMEngine registry of the ``mmrahp`` scope.

    It imports a module of ``package`` when a config first names a class in it, so one model does
    not need the optional dependencies of another.
    """

    def __init__(self, name: str, package: str, parent: root.Registry | None = None) -> None:
        super().__init__(name, parent=parent, scope='mmrahp', locations=[__name__])
        self.package = package

    def get(self, key: str) -> Any:
        if module := _find_components(self.package).get(str(key).removeprefix('mmrahp.')):
            import_module(module)
        return super().get(key)

    def is_registered(self, key: str) -> bool:
        """Unlike ``get``, this never imports a dotted name, so ``key`` may be untrusted."""
        return key in self.module_dict or key in _find_components(self.package)

    def build_with(self, cfg: Mapping[str, Any], **available: Any) -> Any:
        """Build ``cfg``, adding those of ``available`` that its constructor has parameters for."""
        component = cfg.get('type')
        names = _list_parameters(self.get(component) if isinstance(component, str) else component)
        return self.build(dict(cfg), default_args={k: available[k] for k in names & {*available}})


def _list_parameters(component: Any) -> set[str]:
    """The constructor's parameters, following ``**kwargs`` to those of the base classes."""
    names: set[str] = set()
    for base in getattr(component, '__mro__', ()):
        if inspect.isfunction(constructor := vars(base).get('__init__')):
            code = inspect.unwrap(constructor).__code__
            names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            if not code.co_flags & inspect.CO_VARKEYWORDS:
                break
    return names


MODELS = Registry('model', 'mmrahp.models', root.MODELS)
ENCODERS = Registry('vision-language encoder', 'mmrahp.encoders')
DETECTORS = Registry('detector', 'mmrahp.models.detectors')
RELATION_HEADS = Registry('relation head', 'mmrahp.models.relation_heads')
CLASSIFIERS = Registry('predicate classifier', 'mmrahp.models.classifiers')
LOSSES = Registry('loss', 'mmrahp.models.losses')

PROMPT_BANKS = Registry('prompt bank', 'mmrahp.prompts')
CLUSTERERS = Registry('super-entity clusterer', 'mmrahp.prompts')

DATASETS = Registry('dataset', 'mmrahp.datasets', root.DATASETS)
TRANSFORMS = Registry('transform', 'mmrahp.datasets', root.TRANSFORMS)
METRICS = Registry('metric', 'mmrahp.evaluation', root.METRICS)
VISUALIZERS = Registry('visualizer', 'mmrahp.visualization', root.VISUALIZERS)

HOOKS = Registry('hook', 'mmrahp.engine', root.HOOKS)
OPTIM_WRAPPERS = Registry('optimizer wrapper', 'mmrahp.engine', root.OPTIM_WRAPPERS)

# The Runner looks for these in our scope, and warns if they are missing. They hold MMEngine's.
for _parent in (
    root.DATA_SAMPLERS,
    root.OPTIMIZERS,
    root.OPTIM_WRAPPER_CONSTRUCTORS,
    root.PARAM_SCHEDULERS,
    root.VISBACKENDS,
    root.LOOPS,
    root.LOG_PROCESSORS,
    root.WEIGHT_INITIALIZERS,
):
    Registry(_parent.name, 'mmrahp.engine', _parent)
