"""The scene-graph models that OvSGTR's authors released (Chen et al., ECCV 2024)."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mmrahp.engine.converters import common, vg150
from mmrahp.engine.converters.command import OVSGTR_MODES
from mmrahp.structures.splits import apply_split
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

SWIN_B_OPTIONS = {
    'model.detector.backbone': dict(
        embed_dims=128, depths=[2, 2, 18, 2], num_heads=[4, 8, 16, 32], window_size=12
    ),
    'model.detector.neck.in_channels': [256, 512, 1024],
}
#: BERT's pooler, which no forward pass reads, and a constant of older transformers.
UNUSED_KEYS = re.compile(r'bert\.pooler\.dense\.(weight|bias)|bert\.embeddings\.position_ids')
FREQUENCY_TABLE = 'rln_freq_bias.obj_baseline.weight'

_DECODER_LAYER = r'^(decoder\.layers\.\d+)\.'
RENAMES = [
    (r'^backbone\.0\.', 'backbone.'),
    (r'^backbone\.layers\.', 'backbone.stages.'),
    (r'^backbone\.patch_embed\.proj\.', 'backbone.patch_embed.projection.'),
    (r'^(backbone\..*\.attn)\.', r'\1.w_msa.'),
    (r'\.mlp\.fc1\.', '.ffn.layers.0.0.'),
    (r'\.mlp\.fc2\.', '.ffn.layers.1.'),
    (r'^input_proj\.3\.', 'neck.extra_convs.0.'),
    (r'^input_proj\.', 'neck.convs.'),
    (r'^(neck\.\w+\.\d)\.0\.', r'\1.conv.'),
    (r'^(neck\.\w+\.\d)\.1\.', r'\1.gn.'),
    (r'^bert\.', 'language_model.language_backbone.body.model.'),
    (r'^feat_map\.', 'text_feat_map.'),
    (r'^rln_text_proj\.', 'relation_text_map.'),
    (r'^label_enc\.', 'dn_query_generator.label_embedding.'),
    (r'^transformer\.', ''),
    (r'^tgt_embed\.', 'query_embedding.'),
    (r'^enc_output\.', 'memory_trans_fc.'),
    (r'^enc_output_norm\.', 'memory_trans_norm.'),
    (r'^(decoder\.)?rln_embed\.', 'relation_token.'),
    (r'^(decoder\.)?bbox_embed\.(\d+)\.', r'bbox_head.reg_branches.\2.'),
    (r'^(bbox_head\.reg_branches\.\d+)\.layers\.0\.', r'\1.0.'),
    (r'^(bbox_head\.reg_branches\.\d+)\.layers\.1\.', r'\1.2.'),
    (r'^(bbox_head\.reg_branches\.\d+)\.layers\.2\.', r'\1.4.'),
    (r'^(encoder\.text_layers\.\d+\.self_attn)\.', r'\1.attn.'),
    (r'^(encoder\..*)\.norm1\.', r'\1.norms.0.'),
    (r'^(encoder\..*)\.norm2\.', r'\1.norms.1.'),
    *(
        (rf'{_DECODER_LAYER}{original}\.', rf'\1.{name}.')
        for original, name in {
            'self_attn': 'self_attn.attn',
            'norm2': 'norms.0',
            'ca_text': 'cross_attn_text.attn',
            'catext_norm': 'norms.1',
            'norm1': 'norms.2',
            'norm3': 'norms.3',
            'relation_cross_attn': 'relation_attn.attn',
            'norm12': 'relation_norm',
        }.items()
    ),
    *common.FFN_RENAMES,
    (r'^', 'detector.'),
    (r'^detector\.rln_proj\.layers\.0\.', 'relation_head.mlp.0.'),
    (r'^detector\.rln_proj\.layers\.1\.', 'relation_head.mlp.3.'),
    (r'^detector\.rln_classifier\.', 'classifier.linear.'),
    (rf'^detector\.{re.escape(FREQUENCY_TABLE)}$', 'classifier.table'),
]


def convert_checkpoint(
    path: str | Path, cfg_options: Mapping[str, Any], mode: str | None = None
) -> dict[str, Any]:
    """``mode`` is one of ``OVSGTR_MODES``; by default the file's own ``args`` give it."""
    weights, content = common.read_reference_checkpoint(path, 'ovsgtr.py')
    mode = mode or _get_stored_mode(content.get('args'))
    if mode not in OVSGTR_MODES:
        raise InputError(
            f'{path}: it does not record what its training held out; '
            f'give --mode {{{",".join(OVSGTR_MODES)}}}'
        )
    is_closed_set = 'rln_classifier.weight' in weights
    classifier = 'closed_set' if is_closed_set else 'native'
    options: dict[str, Any] = {
        'model.classifier': classifier,
        'model.predicate_prompt': not is_closed_set,
    }
    if len(weights.get('backbone.0.patch_embed.proj.bias', ())) == 128:
        options.update(SWIN_B_OPTIONS)
    cfg = common.load_base_config('rahp/ovsgtr_vg.py', options, cfg_options)
    cfg.model.classifiers = {classifier: cfg.model.classifiers[classifier]}

    weights = {key: w for key, w in weights.items() if not UNUSED_KEYS.fullmatch(key)}
    weights = {key: _convert_layout(key, weight) for key, weight in weights.items()}
    if is_closed_set:
        # It has no predicate prompt, so these only initialize a later fine-tuning.
        for key in weights.keys() & {'feat_map.weight', 'feat_map.bias'}:
            weights.setdefault(key.replace('feat_map', 'rln_text_proj'), weights[key])
    # The encoder's proposals take the branch after those of the decoder's layers.
    proposal_branch = f'transformer.decoder.bbox_embed.{cfg.model.detector.decoder.num_layers}.'
    renames = [(r'^transformer\.enc_out_bbox_embed\.', proposal_branch), *RENAMES]
    test_dataloader = dict(dataset=dict(pipeline=cfg.test_dataloader.dataset.pipeline))
    config = dict(model=cfg.model, test_dataloader=test_dataloader)
    return common.build_checkpoint(config, _build_vocabulary(mode), weights, renames, path)


def _get_stored_mode(args: Any) -> str | None:
    """The two flags, not ``sgg_mode``, decide what the original's loader removes."""
    if getattr(args, 'rln_pretraining', False):
        return 'pretraining'
    if not hasattr(args, 'sgg_mode'):
        return None
    suffix = ''.join(kind for kind in 'dr' if getattr(args, f'sg_ov{kind}_mode', False))
    return f'ov{suffix}' if suffix else 'full'


def _build_vocabulary(mode: str) -> Vocabulary:
    vocabulary = Vocabulary(vg150.OBJECTS, vg150.PREDICATES)
    if mode == 'pretraining':  # Trained on captions, with none of Visual Genome's labels.
        return replace(vocabulary, novel_objects=vg150.OBJECTS, novel_predicates=vg150.PREDICATES)
    return apply_split(
        vocabulary,
        predicates='vg150-ovsgtr' if mode in ('ovr', 'ovdr') else None,
        objects='vg150-ovsgtr' if mode in ('ovd', 'ovdr') else None,
    )


def _convert_layout(key: str, weight: Tensor) -> Tensor:
    """A tensor of an unexpected shape passes unchanged, for `build_checkpoint` to report."""
    size = len(vg150.OBJECTS) + 1
    if re.search(r'\.downsample\.(reduction|norm)\.', key) and weight.shape[-1] % 4 == 0:
        # Swin merges a 2x2 patch column by column, each pixel's channels together. MMDetection's
        # `nn.Unfold` goes row by row, each channel's pixels together.
        return weight.unflatten(-1, (2, 2, -1)).transpose(-1, -3).flatten(-3)
    if key.endswith('rln_embed.weight') and weight.numel() % 2 == 0:
        return weight.reshape(2, -1)
    if key == 'label_enc.weight':  # Only denoising reads it; rows past the classes are label noise.
        return weight[1:size]
    if key.startswith('rln_classifier.'):
        return common.move_background_last(weight)
    if key == FREQUENCY_TABLE and len(weight) == size**2:
        return weight.unflatten(0, (size, size))[1:, 1:].roll(-1, dims=2)
    return weight
