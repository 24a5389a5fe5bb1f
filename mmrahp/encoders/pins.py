"""The revision of each pretrained model. Checkpoints omit these weights, so they must not change.

The feature cache is keyed by model name: when you change a pin's weights, also change the
namespaces under which that model's features are stored.
"""

from typing import NamedTuple


class Pin(NamedTuple):
    """A commit on the Hugging Face Hub, and the SHA-256 of its safetensors weights file."""

    revision: str
    weights_sha256: str


PINS = {
    'facebook/detr-resnet-50': Pin(
        '1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b',
        '830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81',
    ),
    'google-bert/bert-base-uncased': Pin(
        '86b5e0934494bd15c9632b12f734a8a67f723594',
        '68d45e234eb4a928074dfd868cead0219ab85354cc53d20e772753c6bb9169d3',
    ),
    'google/owlvit-base-patch32': Pin(
        'cbc355fb364588351c5d51c7f74465e8e7ec6f72',
        '4dbe0399f0b7d7c8dddf1535a98769cc30743bebc877aea681998c8d984ce52b',
    ),
    'google/siglip2-base-patch16-224': Pin(
        '75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2',
        '612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b',
    ),
    'timm/resnet18.a1_in1k': Pin(
        '491b427b45c94c7fb0e78b5474cc919aff584bbf',
        '80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612',
    ),
    'timm/resnet50.a1_in1k': Pin(
        '767268603ca0cb0bfe326fa87277f19c419566ef',
        '773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb',
    ),
    'timm/vit_base_patch16_clip_224.openai': Pin(
        '977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d',
        '4b8699299b1e8997753c64b052ba32031449d5d853f55a039148560ee02b820f',
    ),
    'timm/vit_base_patch32_clip_224.openai': Pin(
        'a6f597a30f7b82c51704746581f9a4e41421e878',
        'e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31',
    ),
}
