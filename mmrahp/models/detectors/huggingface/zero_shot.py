"""Detectors that take any names: OWL-ViT, OWLv2, Grounding DINO and OmDet-Turbo."""

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert

from mmrahp.encoders.token_limit import check_token_limit
from mmrahp.models.detectors.huggingface.base import Candidates, HuggingFaceDetector
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

TEXT_BATCH_SIZE = 128


class ZeroShotDetector(HuggingFaceDetector):
    """Runs the whole model for each list of names, through its processor alone."""

    def extract_features(self, image: Image.Image) -> Any:
        return image

    def predict_candidates(self, features: Image.Image, queries: Any) -> Candidates:
        names = [list(map(normalize_name, queries))]
        inputs = self.processor(images=features, text=names, return_tensors='pt')
        outputs = self.model(**inputs.to(self.model.device))
        [result] = self.post_process(outputs, threshold=0, target_sizes=[features.size[::-1]])
        return Candidates.from_result(result, features)


class OwlDetector(HuggingFaceDetector):
    """OWL-ViT and OWLv2, whose image features do not depend on the names."""

    nms_iou = 0.5

    def compile_names(self, names: tuple[str, ...]) -> Tensor:
        """The text embeddings [c, d]."""
        tokenizer, config = self.processor.tokenizer, self.model.config
        prompts = [f'a photo of a {normalize_name(name)}' for name in names]
        token_ids = dict(zip(prompts, tokenizer(prompts, verbose=False)['input_ids']))
        limit = config.text_config.max_position_embeddings
        check_token_limit(prompts, token_ids.__getitem__, limit, self.name)
        # The text model is causal and reads the end token, so the padding needs no mask.
        rows = [torch.tensor(token_ids[prompt]) for prompt in prompts]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.model.device)
        encode = getattr(self.model, config.model_type).get_text_features
        return torch.cat([encode(ids).pooler_output for ids in padded.split(TEXT_BATCH_SIZE)])

    def extract_features(self, image: Image.Image) -> tuple[Tensor, Tensor]:
        """The patches' tokens [1, patches, d] and boxes [patches, 4]."""
        inputs = self.processor(images=image, return_tensors='pt').to(self.model.device)
        feature_map = self.model.image_embedder(inputs['pixel_values'])[0]
        tokens = feature_map.flatten(1, 2)
        boxes = self.model.box_predictor(tokens, feature_map)
        # The processor undoes OWLv2's padding. With these logits, it keeps every box.
        outputs = SimpleNamespace(pred_boxes=boxes, logits=torch.zeros_like(boxes))
        [result] = self.post_process(outputs, threshold=0, target_sizes=[image.size[::-1]])
        return tokens, Candidates.from_result(result, image).boxes

    def predict_candidates(self, features: tuple[Tensor, Tensor], queries: Tensor) -> Candidates:
        tokens, boxes = features
        logits = self.model.class_predictor(tokens, queries[None])[0][0]
        return Candidates.from_class_scores(boxes, logits.sigmoid())


class Caption(NamedTuple):
    """Names joined as one text.

    Attributes:
        token_ids: [t].
        weights: [t, c], which average each name's tokens.
    """

    token_ids: Tensor
    weights: Tensor


class GroundingDinoDetector(HuggingFaceDetector):
    """Grounding DINO and MM Grounding DINO. They run once for each caption that the names fill.

    The processor labels a box with any of the caption's words, so names are scored here instead.
    """

    def compile_names(self, names: tuple[str, ...]) -> list[Caption]:
        tokenizer = self.processor.tokenizer
        # [CLS] and [SEP] take two positions.
        limit = self.model.config.max_text_len - 2
        groups: list[list[list[int]]] = [[]]
        for name in names:
            # The model would end the phrase at either character.
            phrase = re.sub(r'[.?]', ' ', normalize_name(name)) + '.'
            ids = tokenizer(phrase, add_special_tokens=False, verbose=False)['input_ids']
            if tokenizer.unk_token_id in ids or not 1 < len(ids) <= limit:
                raise InputError(
                    f'the detector {self.name} cannot read the name {name!r:.80}: it needs 1 to '
                    f"{limit - 1} tokens, all in the detector's vocabulary"
                )
            if sum(map(len, groups[-1])) + len(ids) > limit:
                groups.append([])
            groups[-1].append(ids)
        return list(map(self._build_caption, groups))

    def _build_caption(self, phrases: Sequence[list[int]]) -> Caption:
        """Each of ``phrases`` holds a name's token ids, then the full stop's."""
        tokenizer = self.processor.tokenizer
        token_ids = [tokenizer.cls_token_id, *(i for ids in phrases for i in ids)]
        token_ids.append(tokenizer.sep_token_id)
        weights, start = torch.zeros(len(token_ids), len(phrases)), 1
        for index, ids in enumerate(phrases):
            weights[start : start + len(ids) - 1, index] = 1 / (len(ids) - 1)
            start += len(ids)
        device = self.model.device
        return Caption(torch.tensor(token_ids, device=device), weights.to(device))

    def extract_features(self, image: Image.Image) -> Image.Image:
        return image

    def predict_candidates(self, features: Image.Image, queries: list[Caption]) -> Candidates:
        inputs = self.processor.image_processor(features, return_tensors='pt').to(self.model.device)
        parts, first_label = [], 0
        for token_ids, weights in queries:
            outputs = self.model(input_ids=token_ids[None], **inputs)
            scores = outputs.logits[0, :, : len(token_ids)].sigmoid() @ weights
            boxes = box_convert(outputs.pred_boxes[0], 'cxcywh', 'xyxy')
            part = Candidates.from_class_scores(boxes, scores)
            parts.append(part._replace(labels=part.labels + first_label))
            first_label += weights.shape[1]
        return Candidates(*map(torch.cat, zip(*parts)))
