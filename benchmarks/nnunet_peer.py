"""nnU-Net's 2D network as it plans it for ACDC, with random weights, and little else of nnU-Net.

    python -m benchmarks.nnunet_peer SCAN MASK.nii.gz

It is spared nnU-Net's imports, cubic resampling, worker processes and mirroring, so the real one
is slower. It needs `pip install --no-deps dynamic-network-architectures`.
"""

import sys
from dataclasses import replace

import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import nn
from torch.nn import functional

import medisent

SPACING_MM, PATCH = 1.5625, (256, 224)


def network():
    """It has 20.6 million parameters."""
    return PlainConvUNet(
        input_channels=1,
        n_stages=6,
        features_per_stage=[32, 64, 128, 256, 512, 512],
        conv_op=nn.Conv2d,
        kernel_sizes=3,
        strides=[1, 2, 2, 2, 2, 2],
        n_conv_per_stage=2,
        num_classes=4,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm2d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    ).eval()


@torch.inference_mode()
def segment(net, path):
    """One patch for each slice, and one slice at a time, as nnU-Net's predictor goes."""
    scan = medisent.read_volume(path)
    shape, array = scan.array.shape[:2], np.empty(scan.array.shape, np.uint8)
    size = [round(n * step / SPACING_MM) for n, step in zip(shape, scan.spacing_mm, strict=False)]
    padding = 0, max(PATCH[1] - size[1], 0), 0, max(PATCH[0] - size[0], 0)
    for frame in range(scan.frames):
        image = torch.from_numpy(scan.at(frame).array).float().permute(2, 0, 1)[:, None]
        image = functional.interpolate((image - image.mean()) / image.std(), size, mode="bilinear")
        logits = torch.cat([net(plane[None]) for plane in functional.pad(image, padding)])
        logits = functional.interpolate(logits[..., : size[0], : size[1]], shape, mode="bilinear")
        array[..., frame] = logits.max(1)[1].permute(1, 2, 0).numpy()
    return replace(scan, array=array)


if __name__ == "__main__":
    segment(network(), sys.argv[1]).save(sys.argv[2])
