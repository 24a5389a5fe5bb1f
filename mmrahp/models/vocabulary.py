"""What a prediction is asked for. These values are immutable, so threads may share them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from mmrahp.structures.graph import Task
from mmrahp.structures.vocabulary import Vocabulary

TASKS = get_args(Task)
# One entry can hold a whole encoded prompt bank.
MEMO_CAPACITY = 4


@dataclass(frozen=True, eq=False)
class CompiledVocabulary:
    """A vocabulary with what each part of a model computes from it. It serves any image.

    Attributes:
        queries: The result of the detector's ``compile_vocabulary``.
        embeddings: That of the relation head's.
        prompts: That of the predicate classifier's.
    """

    names: Vocabulary
    queries: Any = None
    embeddings: Any = None
    prompts: Any = None


@dataclass(frozen=True, eq=False)
class PredictionRequest:
    """The options of one prediction, carried by a sample as its ``request``.

    Attributes:
        vocabulary: Compiled for ``task``. Predicted labels index its names.
        top: The ranking is exact up to this K.
        predicates_per_pair: It is also exact with at most this many predicates for each pair.
        keep_scored_pairs: Give the sample ``scored_pairs``, from which scores are explained.
    """

    vocabulary: CompiledVocabulary
    task: Task
    top: int = 100
    predicates_per_pair: int = 1
    keep_scored_pairs: bool = False


class MemoizingModule(nn.Module):
    """A module that memoizes values until its weights, mode or device may have changed.

    In training mode, memoize only what does not depend on trainable weights.
    """

    _memo: tuple[tuple[Hashable, Any], ...] = ()

    def memoize(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return ``compute()``, or its result for an equal ``key`` among the most recent ones."""
        if not (entries := [entry for entry in self._memo if entry[0] == key]):
            # A tensor created in inference mode could not be used in a later backward pass.
            with torch.inference_mode(False), torch.no_grad():
                entries = [(key, compute())]
        # The tuple is replaced, never modified, so concurrent calls need no lock.
        others = (entry for entry in self._memo if entry[0] != key)
        self._memo = (*others, entries[0])[-MEMO_CAPACITY:]
        return entries[0][1]

    def clear_memo(self) -> None:
        self._memo = ()

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:
            self.clear_memo()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.clear_memo()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.clear_memo()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), '_memo': ()}
