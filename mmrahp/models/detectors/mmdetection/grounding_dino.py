"""Grounding DINO with OvSGTR's relation token and predicate prompt."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks.transformer import MultiheadAttention
from mmdet.models import GroundingDINO
from mmdet.models.layers.transformer.grounding_dino_layers import (
    GroundingDinoTransformerDecoderLayer,
)
from mmdet.models.layers.transformer.utils import get_text_sine_pos_embed
from mmengine.model import ModuleList
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.ops import batched_nms, clip_boxes_to_image

from mmrahp.models.detectors.base import Detections, get_input_objects
from mmrahp.models.detectors.mmdetection.common import (
    FeatureMaps,
    MMDetectionAdapter,
    denormalize_boxes,
)
from mmrahp.models.detectors.mmdetection.memory import enable_checkpointing, enable_fused_attention
from mmrahp.models.detectors.mmdetection.name_prompt import NamePrompt
from mmrahp.models.detectors.mmdetection.set_losses import (
    MatchCosts,
    QueryMatches,
    compute_set_losses,
)
from mmrahp.models.vocabulary import MemoizingModule, Task
from mmrahp.registry import DETECTORS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary


class GroundingPrompts(NamedTuple):
    objects: NamePrompt
    predicates: NamePrompt | None


@dataclass
class QuerySet:
    """The predictions of one decoder layer, or of the encoder's proposals."""

    token_logits: Tensor  # [B, Q, T]
    boxes: Tensor  # [B, Q, 4], normalized (cx, cy, w, h)
    states: Tensor  # [B, Q, D]
    relation_token: Tensor  # [B, D]
    predicate_tokens: Tensor  # [B, T', D], after fusion with the image


@dataclass
class GroundingOutputs:
    prompt: NamePrompt
    # The encoder's proposals, with the last layer's states; then each decoder layer.
    sets: list[QuerySet]
    denoising: tuple[Tensor, Tensor, dict] | None  # logits, boxes and mmdet's `dn_meta`


@dataclass
class RelationContext:
    """The relation token's inputs to each decoder layer, and the list of the layers' outputs."""

    content: Tensor  # [B, 1, D]
    position: Tensor  # [B, 1, D]
    memory_pos: Tensor  # [B, S, D]
    outputs: list[Tensor]  # [B, D] for each layer


class RelationTokenLayer(GroundingDinoTransformerDecoderLayer):
    """A decoder layer in which one more token attends densely to the image."""

    def _init_layers(self) -> None:
        super()._init_layers()
        self.relation_attn = MultiheadAttention(**self.self_attn_cfg)
        self.relation_norm = nn.LayerNorm(self.embed_dims)

    def forward(
        self,
        query: Tensor,
        query_pos: Tensor,
        self_attn_mask: Tensor | None,
        memory_text: Tensor,
        relation: RelationContext,
        **image: Any,
    ) -> Tensor:
        """``image`` holds the arguments of mmcv's deformable attention."""
        joint = torch.cat([query, relation.content], dim=1)
        joint_pos = torch.cat([query_pos, relation.position], dim=1)
        if self_attn_mask is not None:
            # Masked like the last object query, since the denoising queries hold ground truth.
            self_attn_mask = F.pad(torch.cat([self_attn_mask, self_attn_mask[-1:]]), (0, 1))
        joint = self.norms[0](self.self_attn(joint, query_pos=joint_pos, attn_mask=self_attn_mask))
        joint = self.cross_attn_text(
            joint, memory_text, query_pos=joint_pos, key_pos=torch.zeros_like(memory_text)
        )
        query, token = self.norms[1](joint).split([query.shape[1], 1], dim=1)
        query = self.norms[2](self.cross_attn(query, query_pos=query_pos, **image))
        token = self.relation_attn(
            token,
            image['value'],
            query_pos=relation.position,
            key_pos=relation.memory_pos,
            key_padding_mask=image['key_padding_mask'],
        )
        joint = self.norms[3](self.ffn(torch.cat([query, self.relation_norm(token)], dim=1)))
        relation.outputs.append(joint[:, -1])
        return joint[:, :-1]


def _subsample_box_encoding(head: Any, inputs: tuple[Tensor]) -> Tensor:
    """A box's positional encoding [B, Q, 2 D], as the reference weights expect it.

    From 3.4.6 on, MMDetection gives twice as many frequencies; every other one is the original's.
    """
    [encoding] = inputs
    step = encoding.shape[-1] // head.layers[0].in_features
    return encoding.unflatten(-1, (-1, 2))[..., ::step, :].flatten(-2)


def _cast_to_float32(_branch: nn.Module, _args: tuple, deltas: Tensor) -> Tensor:
    """The head adds the reference box in place, so bfloat16 would round a box by up to 3 pixels."""
    return deltas.float()


def _compute_token_logits(branch: Any, visual: Tensor, text: Tensor, mask: Tensor) -> Tensor:
    """MMDetection's ``ContrastiveEmbed``, [B, Q, T], without its padding to ``max_text_len``."""
    logits = visual @ text.mT
    if isinstance(branch.log_scale, nn.Parameter):
        logits = logits * branch.log_scale.exp()
    elif branch.log_scale == 'auto':
        logits = logits / visual.shape[-1] ** 0.5
    if branch.bias is not None:
        logits = logits + branch.bias
    return logits.float().masked_fill(~mask[:, None], -torch.inf)


@DETECTORS.register_module()
class GroundingDINOAdapter(MemoizingModule, MMDetectionAdapter, GroundingDINO):
    """It also takes the arguments of MMDetection's GroundingDINO.

    Args:
        denoise: Train with DINO's denoising queries.
        rank_with_predicates: Rank the encoder's proposals by the predicates' tokens too, as
            OvSGTR's reference implementation does.
        checkpoint_activations: Recompute the encoder's image and fusion layers in the backward
            pass.

    Attributes:
        predicate_prompt: Whether the predicates' names are part of the text input.
    """

    open_vocabulary = True
    data_preprocessor_cfg = dict(MMDetectionAdapter.data_preprocessor_cfg, pad_size_divisor=1)
    predicate_prompt = False

    def __init__(
        self,
        denoise: bool = True,
        rank_with_predicates: bool = False,
        checkpoint_activations: bool = True,
        **cfg: Any,
    ) -> None:
        super().__init__(**cfg)
        self.prompt_tokenizer = copy.deepcopy(self.language_model.tokenizer)
        self.denoise = denoise
        self.rank_with_predicates = rank_with_predicates
        for branch in self.bbox_head.reg_branches:
            branch.register_forward_hook(_cast_to_float32)
        for branch in self.bbox_head.cls_branches:
            branch.forward = partial(_compute_token_logits, branch)
        enable_fused_attention(self)
        if checkpoint_activations:
            enable_checkpointing([*self.encoder.layers, *self.encoder.fusion_layers])

    def _init_layers(self) -> None:
        super()._init_layers()
        decoder: Any = self.decoder
        decoder.layers = ModuleList(RelationTokenLayer(**decoder.layer_cfg) for _ in decoder.layers)
        decoder.ref_point_head.register_forward_pre_hook(_subsample_box_encoding)
        self.relation_token = nn.Embedding(2, self.embed_dims)  # content, position
        self.relation_text_map = nn.Linear(self.text_feat_map.in_features, self.embed_dims)

    @property
    def feature_dim(self) -> int:
        return self.embed_dims

    def compile_vocabulary(self, vocabulary: Vocabulary, task: Task) -> GroundingPrompts:
        key = vocabulary, self.predicate_prompt
        return self.memoize(key, partial(self._build_prompts, vocabulary))

    def _build_prompts(self, vocabulary: Vocabulary) -> GroundingPrompts:
        build = partial(NamePrompt.build, self.language_model, self.prompt_tokenizer)
        predicates = None
        if self.predicate_prompt:
            predicates = build(vocabulary.predicates, vocabulary.base_predicate_ids)
        return GroundingPrompts(build(vocabulary.objects, vocabulary.base_object_ids), predicates)

    def run(
        self, maps: Sequence[Tensor], samples: Sequence[SceneGraphSample], prompts: GroundingPrompts
    ) -> GroundingOutputs:
        objects, predicates = prompts
        head, length = self.bbox_head, objects.tokens.shape[1]
        encoder_inputs, layout = self.pre_transformer(maps, samples)
        text = self._encode_prompts(len(samples), objects, predicates)
        padding = layout.pop('memory_mask')
        memory, text_tokens = self.encoder(
            query=encoder_inputs['feat'],
            query_pos=encoder_inputs['feat_pos'],
            key_padding_mask=padding,
            memory_text=text['embedded'],
            pos_text=get_text_sine_pos_embed(
                text['position_ids'][..., None], self.embed_dims, exchange_xy=False
            ),
            text_self_attention_masks=text['masks'],
            **layout,
        )
        object_tokens = (text_tokens[:, :length], text['text_token_mask'][:, :length])

        candidates, grid = self.gen_encoder_output_proposals(
            memory, padding, layout['spatial_shapes']
        )
        ranking_tokens = text_tokens if self.rank_with_predicates else object_tokens[0]
        proposal_logits, references = self._select_proposals(
            candidates, grid, object_tokens, ranking_tokens
        )
        proposals, references = references.sigmoid(), references.detach()
        queries = self.query_embedding.weight.expand(len(samples), -1, -1)
        mask = denoising_meta = None
        if self.training and self.denoise:
            noisy_queries, noisy_boxes, mask, denoising_meta = self.dn_query_generator(samples)
            queries = torch.cat([noisy_queries, queries], dim=1)
            references = torch.cat([noisy_boxes, references], dim=1)
        content, position = self.relation_token.weight.expand(len(samples), -1, -1).chunk(2, dim=1)
        relation = RelationContext(content, position, encoder_inputs['feat_pos'], [])
        states, references = self.decoder(
            query=queries,
            value=memory,
            key_padding_mask=padding,
            self_attn_mask=mask,
            reference_points=references.sigmoid(),
            reg_branches=head.reg_branches,
            memory_text=text_tokens,
            relation=relation,
            **layout,
        )
        logits, boxes = (out.float() for out in head(states, references, *object_tokens))

        denoising_count = queries.shape[1] - self.num_queries
        layers = zip(*(values[:, :, denoising_count:] for values in (logits, boxes, states)))
        predicate_tokens = text_tokens[:, length:]
        sets = [
            QuerySet(layer[0], layer[1], layer[2], token, predicate_tokens)
            for layer, token in zip(layers, relation.outputs)
        ]
        sets.insert(0, replace(sets[-1], token_logits=proposal_logits, boxes=proposals))
        if not denoising_meta:
            return GroundingOutputs(objects, sets, None)
        denoising = logits[:, :, :denoising_count], boxes[:, :, :denoising_count], denoising_meta
        return GroundingOutputs(objects, sets, denoising)

    def _encode_prompts(
        self, batch_size: int, objects: NamePrompt, predicates: NamePrompt | None
    ) -> dict[str, Tensor]:
        """Encode both prompts separately, and concatenate them under a block-diagonal mask.

        OvSGTR shuffles the names. Here that would change nothing: each name attends only to
        itself, and its positions start from zero.
        """
        encodings = []
        for prompt, project in (
            (objects, self.text_feat_map),
            (predicates, self.relation_text_map),
        ):
            if prompt is not None:
                encoded = self._run_language_model(prompt.text)
                encodings.append({**encoded, 'embedded': project(encoded['embedded'])})
        concatenated = {
            key: torch.cat([encoding[key] for encoding in encodings], dim=1)
            for key in ('embedded', 'position_ids', 'text_token_mask')
        }
        concatenated['masks'] = torch.block_diag(*(item['masks'][0] for item in encodings))[None]
        return {
            key: value.expand(batch_size, *value.shape[1:]) for key, value in concatenated.items()
        }

    def _run_language_model(self, text: str) -> dict[str, Tensor]:
        """BERT's outputs, which are memoized while it is frozen."""
        model = self.language_model
        if model.training or any(weight.requires_grad for weight in model.parameters()):
            return model([text])
        device_type = self.level_embed.device.type
        dtype = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        return self.memoize((text, dtype), partial(model, [text]))

    def _select_proposals(
        self,
        memory: Tensor,
        grid: Tensor,
        object_tokens: tuple[Tensor, Tensor],
        ranking_tokens: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The top memory positions' logits [B, Q, T] and boxes before the sigmoid [B, Q, 4].

        A position's rank is that of its largest product with ``ranking_tokens`` [B, T', D].
        """
        logits = self.bbox_head.cls_branches[-1](memory, *object_tokens)
        boxes = self.bbox_head.reg_branches[-1](memory) + grid
        # A very small image has fewer positions than there are queries; they then repeat.
        ranks = torch.arange(self.num_queries, device=memory.device) % memory.shape[1]
        scores = (memory.detach() @ ranking_tokens.detach().mT).amax(dim=2)
        indices = scores.argsort(dim=1, descending=True)[:, ranks, None]
        return logits.take_along_dim(indices, dim=1), boxes.take_along_dim(indices, dim=1).float()

    def compute_detection_losses(
        self,
        outputs: GroundingOutputs,
        samples: Sequence[SceneGraphSample],
        costs: Sequence[MatchCosts],
    ) -> dict[str, Tensor]:
        """The class, L1 and GIoU losses, each summed over the query sets and denoising layers.

        Args:
            costs: The result of :meth:`compute_match_costs` for ``outputs.sets``.
        """
        head, tokens = self.bbox_head, outputs.prompt.tokens
        matches = [image_costs.match_one_to_one() for image_costs in costs]
        losses = compute_set_losses(head, *_stack_sets(outputs.sets), samples, matches, tokens)
        if not outputs.denoising:
            return losses
        logits, boxes, meta = outputs.denoising
        matches = [_match_denoising(meta, len(logits), len(s.gt_instances)) for s in samples]
        denoising_losses = compute_set_losses(head, logits, boxes, samples, matches, tokens)
        return {name: loss + denoising_losses[name] for name, loss in losses.items()}

    @torch.no_grad()
    def compute_match_costs(
        self,
        sets: Sequence[QuerySet],
        prompt: NamePrompt,
        samples: Sequence[SceneGraphSample],
        use_labels: bool = True,
    ) -> list[MatchCosts]:
        """Each image's costs, with one layer for each of ``sets``."""
        assigner, (logits, boxes) = self.bbox_head.assigner, _stack_sets(sets)
        targets = [_add_token_targets(sample.gt_instances, prompt) for sample in samples]
        return [
            MatchCosts(assigner, logits[:, index], boxes[:, index], gt, sample, use_labels)
            for index, (gt, sample) in enumerate(zip(targets, samples))
        ]

    def detect(
        self, features: FeatureMaps, queries: GroundingPrompts, sample: SceneGraphSample, task: Task
    ) -> Detections:
        """The context is the last ``QuerySet``."""
        last = self.run(features.get_maps(sample), [sample], queries).sets[-1]
        if task == 'sgdet':
            return Detections(self._apply_nms(last, queries.objects, sample.img_shape), last)
        [costs] = self.compute_match_costs([last], queries.objects, [sample], task == 'predcls')
        [query_indices] = costs.assign_objects()
        scores = queries.objects.compute_scores(last.token_logits[0, query_indices])
        objects = get_input_objects(sample, scores if task == 'sgcls' else None)
        objects.features = last.states[0, query_indices]
        return Detections(objects, last)

    def _apply_nms(
        self, last: QuerySet, prompt: NamePrompt, img_shape: tuple[int, int]
    ) -> InstanceData:
        """One image's ``bboxes``, ``labels``, ``scores`` and ``features``, after per-class NMS."""
        cfg = self.test_cfg
        class_scores = prompt.compute_scores(last.token_logits[0])
        scores, flat_indices = class_scores.flatten().topk(min(cfg.nms_pre, class_scores.numel()))
        query_indices, labels = torch.unravel_index(flat_indices, class_scores.shape)
        boxes = clip_boxes_to_image(
            denormalize_boxes(last.boxes[0, query_indices], img_shape), img_shape
        )
        detections = InstanceData(
            bboxes=boxes, labels=labels, scores=scores, features=last.states[0, query_indices]
        )
        keep = batched_nms(boxes, scores, labels, cfg.nms.iou_threshold)
        return detections[keep[: cfg.max_per_img]]


def _stack_sets(sets: Sequence[QuerySet]) -> tuple[Tensor, Tensor]:
    """The token logits [L, B, Q, T] and the boxes [L, B, Q, 4] of L sets."""
    return torch.stack([s.token_logits for s in sets]), torch.stack([s.boxes for s in sets])


def _match_denoising(meta: dict, layer_count: int, object_count: int) -> QueryMatches:
    """Each group of denoising queries starts with a positive one for each object, in order."""
    group_count = meta['num_denoising_groups']
    objects = torch.arange(object_count).expand(layer_count, group_count, -1)
    starts = torch.arange(group_count)[:, None] * (meta['num_denoising_queries'] // group_count)
    return QueryMatches((starts + objects).flatten(1), objects.flatten(1))


def _add_token_targets(gt: InstanceData, prompt: NamePrompt) -> InstanceData:
    tokens = prompt.tokens[gt.labels]
    return InstanceData(
        bboxes=gt.bboxes,
        labels=gt.labels,
        positive_maps=tokens,
        text_token_mask=torch.ones_like(tokens, dtype=torch.bool),
    )
