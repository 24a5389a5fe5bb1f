"""Finding the best super pair of Eq. 7 in a large bank on a GPU, by scoring every description."""

import torch
from torch import Tensor

from mmrahp.models.classifiers.chunking import GPU_ELEMENTS, list_chunks, select_pair_features
from mmrahp.prompts.encoding import EncodedBank

# Below any cosine, so that padding is selected last, and no description is selected twice.
PADDING_SCORE, SELECTED_SCORE = -2.0, -3.0


def supports_dense_search(bank: EncodedBank) -> bool:
    """Whether ``bank`` is on a GPU, with float16 descriptions for each super pair."""
    is_shared = bank.region_index.shape[1] == 1
    return bank.regions.is_cuda and bank.regions.dtype == torch.float16 and not is_shared


def find_best_super_pairs(
    relation: Tensor, selector: Tensor, bank: EncodedBank, k: int | None, alpha: float
) -> Tensor:
    """The j [n, P] that maximizes Eq. 6, for R and U [n, d].

    The products with the descriptions run on tensor cores: R and U are rounded to float16 like
    the bank, and the sums are float32. ``topk`` would start a thread block for each triplet's few
    descriptions, so the selection is k reductions over a leading axis instead.
    """
    if find_best_super_pairs not in bank.cache:
        index = bank.region_index.flatten(0, 1).T.contiguous()
        prompts = bank.regions[index].masked_fill_(index[..., None] < 0, 0)
        bank.cache[find_best_super_pairs] = prompts.flatten(0, 1), index < 0
    prompts, is_padding = bank.cache[find_best_super_pairs]  # [L * P * J, d] and [L, P * J]
    k = min(k or len(is_padding), len(is_padding))
    counts = (~is_padding).sum(dim=0).clamp(max=k)
    region_weights = alpha / counts.clamp(min=1)
    entity_weights = 1 - alpha * (counts > 0)

    def compute_cosines(vectors: Tensor) -> Tensor:
        cosines = torch.mm(vectors.half(), prompts.T, out_dtype=torch.float32)
        return cosines.unflatten(1, is_padding.shape)

    results = []
    for indices in list_chunks(len(relation), GPU_ELEMENTS // len(prompts)):
        relations, selectors = select_pair_features(relation, selector, indices)
        scores = compute_cosines(relations)
        if k < len(is_padding):
            selection = scores.clone() if selectors is relations else compute_cosines(selectors)
            scores = scores.gather(1, _select_top_descriptions(selection, is_padding, k))
        mixed = (relations @ bank.entity.flatten(0, 1).T).mul_(entity_weights)
        mixed.addcmul_(scores.sum(dim=1), region_weights)
        results.append(mixed.unflatten(1, bank.entity.shape[:2]).argmax(dim=2))
    return torch.cat(results)


def _select_top_descriptions(scores: Tensor, is_padding: Tensor, k: int) -> Tensor:
    """The indices [n, k, triplets] of the top ``scores`` [n, L, triplets], which it overwrites."""
    scores.masked_fill_(is_padding, PADDING_SCORE)
    indices = [scores.argmax(dim=1, keepdim=True)]
    for _ in range(k - 1):
        indices.append(scores.scatter_(1, indices[-1], SELECTED_SCORE).argmax(dim=1, keepdim=True))
    return torch.cat(indices, dim=1)
