"""Tiny, randomly initialized transformers detectors, saved as a user's directory would be."""

import torch
import transformers

from mmrahp.encoders.hub import load_pretrained

CLIP_TOKENIZER, BERT_TOKENIZER = 'google/owlvit-base-patch32', 'google-bert/bert-base-uncased'
TOWER = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
SWIN = dict(
    model_type='swin', embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4]
)
IMAGE_SIZE = dict(height=128, width=128)


def build_owlv2():
    config = transformers.Owlv2Config(
        text_config=TOWER,
        vision_config=dict(TOWER, image_size=128, patch_size=16),
        projection_dim=32,
    )
    model = transformers.Owlv2ForObjectDetection(config)
    # The default initialization saturates the scores, and collapses the boxes.
    for weight in (*model.box_head.parameters(), *model.class_head.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    processor = transformers.Owlv2Processor(
        transformers.Owlv2ImageProcessor(size=IMAGE_SIZE),
        load_pretrained(transformers.AutoTokenizer, CLIP_TOKENIZER),
    )
    return model, processor


def build_grounding_dino():
    config = transformers.GroundingDinoConfig(
        backbone_config=SWIN,
        text_config=dict(TOWER, model_type='bert'),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        num_queries=12,
        max_text_len=12,
    )
    model = transformers.GroundingDinoForObjectDetection(config)
    torch.nn.init.constant_(model.model.decoder.layer_norm.weight, 0.2)
    processor = transformers.GroundingDinoProcessor(
        transformers.GroundingDinoImageProcessor(size=dict(shortest_edge=128, longest_edge=192)),
        load_pretrained(transformers.AutoTokenizer, BERT_TOKENIZER),
    )
    return model, processor


def build_omdet_turbo():
    config = transformers.OmDetTurboConfig(
        text_config=dict(TOWER, model_type='clip_text_model', hidden_size=16),
        backbone_config=SWIN,
        apply_layernorm_after_vision_backbone=False,
        encoder_in_channels=[16, 32, 64],
        vision_features_channels=[32] * 3,
        text_projection_in_dim=16,
        text_projection_out_dim=16,
        class_embed_dim=16,
        d_model=32,
        encoder_hidden_dim=32,
        decoder_hidden_dim=32,
        encoder_dim_feedforward=32,
        decoder_dim_feedforward=32,
        task_encoder_hidden_dim=32,
        decoder_num_layers=1,
        num_queries=12,
        image_size=128,
    )
    processor = transformers.OmDetTurboProcessor(
        transformers.DetrImageProcessor(size=IMAGE_SIZE, do_pad=False),
        load_pretrained(transformers.AutoTokenizer, CLIP_TOKENIZER),
    )
    return transformers.OmDetTurboForObjectDetection(config), processor


def build_yolos():
    id2label = dict(enumerate(['N/A', 'person', 'Cup', 'N/A', 'plate']))
    config = transformers.YolosConfig(
        **TOWER, image_size=[128, 128], num_detection_tokens=12, id2label=id2label
    )
    model = transformers.YolosForObjectDetection(config)
    # By default, all queries are equal.
    for weight in (model.vit.embeddings.detection_tokens, *model.bbox_predictor.parameters()):
        torch.nn.init.normal_(weight, std=0.2)
    return model, transformers.YolosImageProcessor(size=IMAGE_SIZE)


BUILDERS = dict(
    owlv2=build_owlv2,
    grounding_dino=build_grounding_dino,
    omdet_turbo=build_omdet_turbo,
    yolos=build_yolos,
)


def write_detector(name, directory):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for component in BUILDERS[name]():
            component.save_pretrained(directory)
    return directory
