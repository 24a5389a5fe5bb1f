"""Tiny random state dicts with the keys of three reference implementations."""

import torch
from transformers import BertConfig, BertModel

BLOCK_COUNTS = (3, 4, 6, 3)
STRIDES = (4, 8, 16, 32, 64)


class StateDictBuilder(dict):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def add_tensor(self, key, *shape):
        fan_in = torch.Size(shape[1:]).numel()
        self[key] = torch.randn(shape, generator=self.generator) / fan_in**0.5

    def add_layer(self, name, *shape):
        self.add_tensor(f'{name}.weight', *shape)
        self.add_tensor(f'{name}.bias', shape[0])

    def add_convolution(self, name, norm_name, *shape):
        """A convolution without a bias, then a frozen batch norm."""
        self.add_tensor(f'{name}.weight', *shape)
        self.add_layer(norm_name, shape[0])
        self.add_tensor(f'{norm_name}.running_mean', shape[0])
        self[f'{norm_name}.running_var'] = 1 + torch.rand(shape[0], generator=self.generator)

    def add_attention(self, name, width):
        self.add_tensor(f'{name}.in_proj_weight', 3 * width, width)
        self.add_tensor(f'{name}.in_proj_bias', 3 * width)
        self.add_layer(f'{name}.out_proj', width, width)

    def add_transformer_layer(self, name, width, attentions, norms):
        for attention in attentions:
            self.add_attention(f'{name}.{attention}', width)
        for norm in norms:
            self.add_layer(f'{name}.{norm}', width)
        self.add_layer(f'{name}.linear1', 8, width)
        self.add_layer(f'{name}.linear2', width, 8)

    def add_mlp(self, name, *widths):
        for index, (inputs, outputs) in enumerate(zip(widths, widths[1:])):
            self.add_layer(f'{name}.layers.{index}', outputs, inputs)


def list_blocks():
    """(stage, index, input channels, planes) of a ResNet-50 at a sixteenth of the width."""
    for stage, count in enumerate(BLOCK_COUNTS):
        planes = 4 * 2**stage
        for index in range(count):
            yield stage, index, 4 * planes if index else 2 * planes if stage else 4, planes


def format_options(options):
    return ['--cfg-options', *(f'model.detector.{key}={value}' for key, value in options.items())]


RESNET_OPTIONS = {'backbone.depth': 50, 'backbone.stem_channels': 4, 'backbone.base_channels': 4}
TANG_OPTIONS = {
    **RESNET_OPTIONS,
    'backbone.groups': 2,
    'backbone.base_width': 2,
    'neck.in_channels': [16, 32, 64, 128],
    'neck.out_channels': 8,
    'rpn_head.in_channels': 8,
    'rpn_head.feat_channels': 8,
    'roi_head.bbox_roi_extractor.out_channels': 8,
    'roi_head.bbox_head.in_channels': 8,
    'roi_head.bbox_head.fc_out_channels': 16,
}


def build_tang_weights(class_count=150):
    weights = StateDictBuilder()
    weights.add_convolution('backbone.body.stem.conv1', 'backbone.body.stem.bn1', 4, 3, 7, 7)
    # So small that an epsilon of 1e-5 would change the features by a third.
    weights['backbone.body.stem.conv1.weight'] *= 5e-5
    weights['backbone.body.stem.bn1.running_mean'] *= 1e-3
    weights['backbone.body.stem.bn1.running_var'] *= 1e-5
    for stage, index, inputs, planes in list_blocks():
        block = f'backbone.body.layer{stage + 1}.{index}'
        shapes = (planes, inputs, 1, 1), (planes, planes // 2, 3, 3), (4 * planes, planes, 1, 1)
        for number, shape in enumerate(shapes, start=1):
            weights.add_convolution(f'{block}.conv{number}', f'{block}.bn{number}', *shape)
        if not index:
            names = f'{block}.downsample.0', f'{block}.downsample.1'
            weights.add_convolution(*names, 4 * planes, inputs, 1, 1)
            weights.add_layer(f'backbone.fpn.fpn_inner{stage + 1}', 8, 4 * planes, 1, 1)
            weights.add_layer(f'backbone.fpn.fpn_layer{stage + 1}', 8, 8, 3, 3)
    for level, stride in enumerate(STRIDES):
        halves = (stride * torch.tensor([[16, 4], [10, 6], [8, 10], [4, 12]]) - 1) / 2
        anchors = (stride - 1) / 2 + torch.cat([-halves, halves], dim=1)
        weights[f'rpn.anchor_generator.cell_anchors.{level}'] = anchors
    weights.add_layer('rpn.head.conv', 8, 8, 3, 3)
    weights.add_layer('rpn.head.cls_logits', 4, 8, 1, 1)
    weights.add_layer('rpn.head.bbox_pred', 16, 8, 1, 1)
    weights.add_layer('roi_heads.box.feature_extractor.fc6', 16, 8 * 7 * 7)
    weights.add_layer('roi_heads.box.feature_extractor.fc7', 16, 16)
    weights.add_layer('roi_heads.box.predictor.cls_score', class_count + 1, 16)
    weights.add_layer('roi_heads.box.predictor.bbox_pred', 4 * (class_count + 1), 16)
    for layer in ('rpn.head.bbox_pred', 'roi_heads.box.predictor.bbox_pred'):
        weights[f'{layer}.weight'] *= 0.02
    return dict(weights)


def _list_transformer_options(width, attentions, feed_forward_networks):
    options = {f'{name}.embed_dims': width for name in attentions + feed_forward_networks}
    options.update({f'{name}.feedforward_channels': 8 for name in feed_forward_networks})
    return {
        **options,
        'encoder.num_layers': 1,
        'decoder.num_layers': 2,
        'num_queries': 5,
        'neck.out_channels': width,
        'bbox_head.embed_dims': width,
        'positional_encoding.num_feats': width // 2,
    }


_ATTENTIONS = [
    'encoder.layer_cfg.self_attn_cfg',
    'decoder.layer_cfg.self_attn_cfg',
    'decoder.layer_cfg.cross_attn_cfg',
]
_NETWORKS = ['encoder.layer_cfg.ffn_cfg', 'decoder.layer_cfg.ffn_cfg']
SGTR_OPTIONS = {
    **RESNET_OPTIONS,
    **_list_transformer_options(16, _ATTENTIONS, _NETWORKS),
    'neck.in_channels': [128],
}


def build_sgtr_weights(class_count=150):
    weights = StateDictBuilder()
    convolutions = {'backbone.stem.conv1': (4, 3, 7, 7)}
    for stage, index, inputs, planes in list_blocks():
        block = f'backbone.res{stage + 2}.{index}'
        convolutions[f'{block}.conv1'] = planes, inputs, 1, 1
        convolutions[f'{block}.conv2'] = planes, planes, 3, 3
        convolutions[f'{block}.conv3'] = 4 * planes, planes, 1, 1
        if not index:
            convolutions[f'{block}.shortcut'] = 4 * planes, inputs, 1, 1
    for name, shape in convolutions.items():
        weights.add_convolution(name, f'{name}.norm', *shape)
    weights.add_layer('input_proj', 16, 128, 1, 1)
    norms = ['norm1', 'norm2', 'norm3']
    weights.add_transformer_layer('transformer.encoder.layers.0', 16, ['self_attn'], norms[:2])
    for index in range(2):
        name = f'transformer.decoder.layers.{index}'
        weights.add_transformer_layer(name, 16, ['self_attn', 'multihead_attn'], norms)
    weights.add_layer('transformer.decoder.norm', 16)
    weights.add_tensor('query_embed.weight', 5, 16)
    weights.add_layer('class_embed', class_count + 1, 16)
    weights.add_mlp('bbox_embed', 16, 16, 16, 4)
    weights.add_tensor('criterion.empty_weight', class_count + 1)
    return dict(weights)


OVSGTR_OPTIONS = {
    **_list_transformer_options(
        32,
        [
            *_ATTENTIONS,
            'encoder.text_layer_cfg.self_attn_cfg',
            'decoder.layer_cfg.cross_attn_text_cfg',
        ],
        [*_NETWORKS, 'encoder.text_layer_cfg.ffn_cfg'],
    ),
    **{f'encoder.fusion_layer_cfg.{key}': 32 for key in ('v_dim', 'l_dim', 'embed_dim')},
    'backbone.embed_dims': 2,
    'backbone.depths': [1] * 4,
    'backbone.num_heads': [1] * 4,
    'neck.in_channels': [4, 8, 16],
}


def write_bert(directory):
    tokens = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', '.', '?']
    sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
    bert = BertModel(BertConfig(vocab_size=len(tokens), **sizes))
    bert.save_pretrained(directory)
    (directory / 'vocab.txt').write_text('\n'.join(tokens) + '\n')
    return bert


def _add_swin(weights):
    weights.add_layer('backbone.0.patch_embed.proj', 2, 3, 4, 4)
    weights.add_layer('backbone.0.patch_embed.norm', 2)
    for stage, width in enumerate((2, 4, 8, 16)):
        block = f'backbone.0.layers.{stage}.blocks.0'
        shapes = {
            'norm1': (width,),
            'norm2': (width,),
            'attn.qkv': (3 * width, width),
            'attn.proj': (width, width),
            'mlp.fc1': (4 * width, width),
            'mlp.fc2': (width, 4 * width),
        }
        for name, shape in shapes.items():
            weights.add_layer(f'{block}.{name}', *shape)
        weights.add_tensor(f'{block}.attn.relative_position_bias_table', 169, 1)
        weights[f'{block}.attn.relative_position_index'] = torch.zeros(49, 49, dtype=torch.long)
        if stage < 3:
            merging = f'backbone.0.layers.{stage}.downsample'
            weights.add_tensor(f'{merging}.reduction.weight', 2 * width, 4 * width)
            weights.add_layer(f'{merging}.norm', 4 * width)
        if stage:
            weights.add_layer(f'backbone.0.norm{stage}', width)


def build_ovsgtr_weights(bert, closed_set):
    weights = StateDictBuilder()
    _add_swin(weights)
    weights.update({f'bert.{key}': weight for key, weight in bert.state_dict().items()})
    weights['bert.embeddings.position_ids'] = torch.arange(512)[None]
    for level, shape in enumerate([(4, 1, 1), (8, 1, 1), (16, 1, 1), (16, 3, 3)]):
        weights.add_layer(f'input_proj.{level}.0', 32, *shape)
        weights.add_layer(f'input_proj.{level}.1', 32)
    encoder, decoder = 'transformer.encoder', 'transformer.decoder'
    weights.add_transformer_layer(f'{encoder}.layers.0', 32, [], ['norm1', 'norm2'])
    weights.add_transformer_layer(f'{encoder}.text_layers.0', 32, ['self_attn'], ['norm1', 'norm2'])
    for side in 'vl':
        weights.add_tensor(f'{encoder}.fusion_layers.0.gamma_{side}', 32)
        weights.add_layer(f'{encoder}.fusion_layers.0.layer_norm_{side}', 32)
        for prefix in ('', 'values_', 'out_'):
            weights.add_layer(f'{encoder}.fusion_layers.0.attn.{prefix}{side}_proj', 32, 32)
    attentions = ['self_attn', 'ca_text', 'relation_cross_attn']
    norms = ['norm1', 'norm2', 'norm3', 'catext_norm', 'norm12']
    for index in range(2):
        weights.add_transformer_layer(f'{decoder}.layers.{index}', 32, attentions, norms)
    widths = dict(sampling_offsets=256, attention_weights=128, value_proj=32, output_proj=32)
    for name, width in widths.items():
        weights.add_layer(f'{encoder}.layers.0.self_attn.{name}', width, 32)
        for index in range(2):
            weights.add_layer(f'{decoder}.layers.{index}.cross_attn.{name}', width, 32)
    weights.add_layer(f'{decoder}.norm', 32)
    weights.add_mlp(f'{decoder}.ref_point_head', 64, 32, 32)
    weights.add_tensor('transformer.level_embed', 4, 32)
    weights.add_tensor('transformer.tgt_embed.weight', 5, 32)
    weights.add_layer('transformer.enc_output', 32, 32)
    weights.add_layer('transformer.enc_output_norm', 32)
    for name in ('bbox_embed.0', 'bbox_embed.1', 'transformer.enc_out_bbox_embed'):
        weights.add_mlp(name, 32, 32, 32, 4)
    weights.add_tensor('rln_embed.weight', 1, 64)
    aliased = [key for key in weights if key.startswith(('bbox_embed', 'rln_embed'))]
    weights.update({f'{decoder}.{key}': weights[key] for key in aliased})
    weights.add_tensor('label_enc.weight', 2001, 32)
    weights.add_layer('feat_map', 32, 8)
    weights.add_mlp('rln_proj', 96, 2048, 32)
    if closed_set:
        weights.add_layer('rln_classifier', 51, 32)
        weights.add_tensor('rln_freq_bias.obj_baseline.weight', 151 * 151, 51)
    else:
        weights.add_layer('rln_text_proj', 32, 8)
    return dict(weights)
