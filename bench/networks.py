"""Other people's networks for the benchmarks, from their own packages, with random weights.

They need transformers, diffusers, MONAI and timm. Those that would take seconds are scaled down.
"""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class FirstResult(nn.Module):
    """Transformers and diffusers return a record. Every engine can compare its first field."""

    def __init__(self, model: nn.Module, *further_inputs: Any) -> None:
        super().__init__()
        self.model, self._further = model, further_inputs

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, *self._further)[0]


def transformers(kind: str, **options: Any) -> nn.Module:
    model = getattr(importlib.import_module("transformers"), kind)
    return FirstResult(
        model(model.config_class(num_labels=1000 if "Image" in kind else 19, **options))
    )


def timm(name: str) -> nn.Module:
    return importlib.import_module("timm").create_model(name)


def monai(kind: str, **options: Any) -> nn.Module:
    return getattr(importlib.import_module("monai.networks.nets"), kind)(**options)


def resnet18() -> nn.Module:
    widths = [64, 128, 256, 512]
    options = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": widths}
    return transformers("ResNetForImageClassification", **options)


def resnet50_features() -> nn.Module:
    return transformers("ResNetModel")


def wav2vec2_encoder() -> nn.Module:
    from transformers.models.wav2vec2 import modeling_wav2vec2 as wav2vec2

    return wav2vec2.Wav2Vec2FeatureEncoder(wav2vec2.Wav2Vec2Config())


def unet3d() -> nn.Module:
    levels = {"channels": (16, 32, 64, 128, 256), "strides": (2,) * 4, "num_res_units": 2}
    return monai("UNet", spatial_dims=3, in_channels=1, out_channels=2, **levels)


def vae_decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 3, (64, 128, 256), layers_per_block=1)


def diffusion_unet() -> nn.Module:
    from diffusers import UNet2DModel

    model = UNet2DModel(block_out_channels=(64, 128, 128, 256), layers_per_block=1)
    return FirstResult(model, 500)


def hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=128))


def small() -> nn.Module:
    """Three convolutions that are over in microseconds, so that the cost of a call shows."""
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 10, 3)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


_PHOTO = 3, 224, 224
# Each network's maker, and the shape of one input.
NETWORKS = {
    "resnet50": (lambda: transformers("ResNetForImageClassification"), _PHOTO),
    "densenet121": (lambda: timm("densenet121"), _PHOTO),
    "efficientnet_b0": (lambda: timm("efficientnet_b0"), _PHOTO),
    "mobilenet_v3": (lambda: timm("mobilenetv3_large_100"), _PHOTO),
    "convnext_tiny": (
        # At the usual 1e-6, a wrong block would not show in the result.
        lambda: transformers("ConvNextForImageClassification", layer_scale_init_value=0.5),
        _PHOTO,
    ),
    "segformer_b0": (lambda: transformers("SegformerForSemanticSegmentation"), (3, 256, 256)),
    "wav2vec2": (lambda: transformers("Wav2Vec2Model"), (32_000,)),
    "vae_decoder": (vae_decoder, (4, 24, 24)),
    "diffusion_unet": (diffusion_unet, (3, 48, 48)),
    "segresnet3d": (lambda: monai("SegResNet"), (1, 64, 64, 64)),
    "unet3d": (unet3d, (1, 96, 96, 96)),
    "mobilenet_v2": (lambda: timm("mobilenetv2_100"), _PHOTO),
    "resnet18": (resnet18, _PHOTO),
    "unet": (lambda: monai("BasicUNet", spatial_dims=2, norm="batch", act="relu"), (1, 128, 128)),
    "wav2vec2_encoder": (wav2vec2_encoder, (32_000,)),
    "hifigan": (hifigan, (96, 80)),
    "small": (small, (3, 16, 16)),
}
# A random draw from timm's models that have 20 convolutions or more, up to 30 million parameters
# and inputs of 224x224, with at most one from each of its source files.
TIMM_SAMPLE = (
    *("mixnet_m", "coat_lite_mini", "hrnet_w18_small_v2", "rexnetr_150", "lcnet_035", "emo_6m"),
    *("legacy_seresnet34", "coatnet_0_rw_224", "tinynext_s", "swiftformer_s", "repghostnet_150"),
    *("iformer_l2_distilled", "res2net50_14w_8s", "starnet_s1", "convnext_nano_ols", "dla60x_c"),
    *("efficientvim_m3", "resnetblur50d", "levit_conv_256", "resnetv2_18"),
)
# A second such draw, from other source files.
TIMM_SAMPLE += (
    *("lowformer_e1", "efficientvit_m2", "hgnetv2_b4", "lcnetv2_base", "focalnet_tiny_lrf"),
    *("shvit_s3", "cpubone_t0", "fasternet_t2", "hardcorenas_a", "repvgg_a2", "gcvit_xtiny"),
    *("densenet169", "xcit_tiny_24_p8_224", "tiny_vit_11m_224"),
)
NETWORKS |= {name: (partial(timm, name), _PHOTO) for name in TIMM_SAMPLE}


def for_inference(name: str, batch: int) -> tuple[nn.Module, Tensor]:
    """Return a network and an input. Batch norm has such inputs' statistics, as after training."""
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    model, x = make().eval(), torch.randn(batch, *shape)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        if norms:
            model(torch.randn(4, *shape) * torch.arange(1, 5).view(4, *[1] * len(shape)) / 2)
    return model.eval(), x
