"""An encoder, a detector and a relation head, as a user would write them outside the package."""

import zlib

import torch
from mmengine.structures import InstanceData
from torch import nn
from torch.nn import functional as F

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.models.detectors import Detections, Detector, get_input_objects
from mmrahp.models.relation_heads import RelationHead
from mmrahp.registry import DETECTORS, ENCODERS, RELATION_HEADS


@ENCODERS.register_module()
class HashEncoder(VisionLanguageEncoder):
    """A text is a random vector seeded by its checksum; a region is its mean color."""

    embed_dim = 24

    def encode_text(self, texts, dtype=torch.float32, truncate=False):
        generators = (torch.Generator().manual_seed(zlib.crc32(text.encode())) for text in texts)
        rows = [torch.randn(1, self.embed_dim, generator=generator) for generator in generators]
        return F.normalize(torch.cat([torch.zeros(0, self.embed_dim), *rows])).to(dtype)

    def encode_regions(self, image, boxes):
        crops = [image[:, y1 : y2 + 1, x1 : x2 + 1] for x1, y1, x2, y2 in boxes.long().tolist()]
        colors = [crop.float().mean(dim=(1, 2))[None] for crop in crops]
        return F.normalize(torch.cat([torch.zeros(0, 3), *colors]).repeat(1, 8) + 1)


@DETECTORS.register_module()
class ColorDetector(Detector):
    """Class i is the box around the pixels whose channel i is saturated."""

    def extract_features(self, images):
        return [image > 200 for image in images]

    def detect(self, features, queries, sample, task):
        if task == 'predcls':
            return Detections(get_input_objects(sample))
        labels = features.flatten(1).any(dim=1).nonzero()[:, 0]
        points = [features[label].nonzero().flip(1) for label in labels]
        boxes = torch.stack([torch.cat([xy.amin(0), xy.amax(0) + 1]) for xy in points]).float()
        return Detections(InstanceData(bboxes=boxes, labels=labels, scores=torch.ones(len(boxes))))


@RELATION_HEADS.register_module()
class OffsetHead(RelationHead):
    def __init__(self, width=32):
        super().__init__()
        self.out_dim = width
        self.mlp = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, inputs):
        subjects, objects = inputs.gather_normalized_boxes().unbind(1)
        return self.mlp(5 * (subjects - objects))
