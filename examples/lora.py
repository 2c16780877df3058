"""LoRA fine-tuning of a pretrained ResNet-18. The backbone is frozen, so nodes send only the adapters and the head.

It needs `pip install timm`. `task.data` may also be a .npz or a directory of class directories.

fleetlearn run demo --set task.name=classify --set task.data=signs --set task.model=examples/lora.py:build
"""

import timm
import torch
from torch import Tensor, nn

BACKBONE, RANK = "resnet18.a1_in1k", 4


class LoraConv2d(nn.Module):
    """A frozen convolution plus a trainable one of rank `RANK`, which starts at zero."""

    def __init__(self, base: nn.Conv2d) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Conv2d(base.in_channels, RANK, base.kernel_size, base.stride, base.padding, bias=False)
        self.up = nn.Conv2d(RANK, base.out_channels, 1, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.base(features) + self.up(self.down(features))


class Classifier(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.backbone = timm.create_model(BACKBONE, pretrained=True, num_classes=0)
        timm.utils.freeze(self.backbone)  # This also freezes the BatchNorm statistics.
        for block in list(self.backbone.modules()):
            if isinstance(block, timm.models.resnet.BasicBlock):
                block.conv1, block.conv2 = LoraConv2d(block.conv1), LoraConv2d(block.conv2)
        self.head = nn.Linear(self.backbone.num_features, class_count)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.backbone.pretrained_cfg[name]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone((images - self.mean) / self.std))


def build(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    return Classifier(class_count)
