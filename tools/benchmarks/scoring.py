"""RAHP's scorer against a bank of VG's size, compared with the reference implementation.

The bank is the embedded one with the names of the 30 VG super entities filled in, for VG150's 50
predicates: 45,000 entity-aware prompts, each with 7 model-written descriptions, all encoded by
CLIP ViT-B/32. The first run encodes them, which takes about 15 minutes on one core.

The pairs are real: ordered pairs of the ground-truth boxes of VRD's validation images. U is CLIP's
feature of the union crop. Without a head trained on VG, R is the mean of U and the feature of the
subject's crop, which differs from U and distinguishes a pair's two directions.
"""

from functools import partial
from itertools import permutations

import torch
from benchmarks.harness import Row, time_in_turn
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import pil_to_tensor

from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.precision import get_default_device
from mmrahp.engine.converters import vg150
from mmrahp.models.classifiers.scoring import HierarchicalScorer
from mmrahp.prompts import EmbeddedPromptBank
from mmrahp.prompts.encoding import EncodedBank, encode_bank
from mmrahp.structures.jsonl import read_graphs
from mmrahp.structures.photos import load_image
from mmrahp.utils.files import get_data_dir

PAIR_COUNTS = (56, 380, 1260)
BOXES_PER_IMAGE = 6


class ReferenceScorer:
    """The reference implementation's scorer: a Python loop over every (predicate, super pair).

    It computes another function than the paper's, with one region product where the paper has two,
    so it is the baseline for time only.
    """

    def __init__(self, bank: EncodedBank) -> None:
        self.entity = bank.entity
        self.regions = [bank.regions[index[index >= 0]].float() for index in bank.region_index]
        self.lengths = (bank.region_index >= 0).sum(dim=-1).tolist()

    def __call__(self, relation: Tensor, image: Tensor) -> Tensor:
        relation, image = F.normalize(relation, dim=-1), F.normalize(image, dim=-1)
        entity = relation @ F.normalize(self.entity, dim=-1).flatten(0, 1).T / 0.07
        columns = []
        for regions, lengths in zip(self.regions, self.lengths):
            scores = image @ F.normalize(regions, dim=-1).T / 0.07
            means = [
                (chunk.topk(3, dim=1).values if chunk.shape[1] >= 3 else chunk).mean(dim=1)
                for chunk in scores.split(lengths, dim=1)
            ]
            columns.append(torch.stack(means, dim=1))
        region = torch.stack(columns, dim=1)
        return 0.5 * entity.view_as(region).amax(dim=2) + 0.5 * region.amax(dim=2)


def encode_vrd_pairs(count: int) -> tuple[Tensor, Tensor]:
    """R and U [count, d]."""
    encoder, relations, unions = build_encoder(device=get_default_device()), [], []
    for graph in read_graphs(get_data_dir() / 'vrd' / 'val.jsonl'):
        boxes = torch.tensor([item.box for item in graph.objects[:BOXES_PER_IMAGE]])
        if len(boxes) < 2 or not graph.image:
            continue
        pairs = boxes[torch.tensor(list(permutations(range(len(boxes)), 2)))]
        enclosing = torch.cat([pairs[..., :2].amin(dim=1), pairs[..., 2:].amax(dim=1)], dim=1)
        image = pil_to_tensor(load_image(graph.image))
        subject, union = encoder.encode_regions(image, torch.cat([pairs[:, 0], enclosing])).chunk(2)
        relations.append(F.normalize(subject + union, dim=-1))
        unions.append(union)
        if sum(map(len, unions)) >= count:
            break
    return torch.cat(relations)[:count], torch.cat(unions)[:count]


def load_bank() -> EncodedBank:
    return encode_bank(
        EmbeddedPromptBank('vg30', fill_names=True),
        vg150.PREDICATES,
        build_encoder(device=get_default_device()),
    )


@torch.no_grad()
def run() -> list[Row]:
    relation, union = encode_vrd_pairs(max(PAIR_COUNTS))
    [loading] = time_in_turn(load_bank, rounds=1)
    bank = load_bank().to(relation.device)
    size = f'{bank.entity.shape[:2].numel():,} + {len(bank.regions):,} prompts'
    rows = [Row('load a VG-size bank from its cache', loading, check=size)]
    reference, fast, exact = (
        ReferenceScorer(bank),
        HierarchicalScorer(exact=False),
        HierarchicalScorer(),
    )
    for count in PAIR_COUNTS:
        pairs = relation[:count], union[:count]
        jobs = partial(fast, *pairs, bank), partial(exact, *pairs, bank), partial(reference, *pairs)
        approximate, expected = jobs[0](), jobs[1]()  # This warms them up too.
        *times, baseline = time_in_turn(*jobs, rounds=3 if count < 100 else 1, warm_up=False)
        agreement = (approximate.argmax(dim=1) == expected.argmax(dim=1)).float().mean()
        error = (expected - approximate).abs().max()
        checks = (
            f'top predicate as exact on {agreement:.1%}; cosines within {error:.4f}',
            'Eq. 3 to 7',
        )
        for mode, seconds, check in zip(('shortlist', 'exact'), times, checks):
            workload = f'score {count:,} pairs against a VG-size bank, {mode}'
            rows.append(Row(workload, seconds, "the release's loop", baseline, check))
    return rows
