"""A detector with torchvision's contract, which computes its own loss, and mAP over the whole test set as the score.

fleetlearn run demo --set task.name=examples/detector.py:task --set training.learning_rate=0.01
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fleetlearn import Fleet, Task

CLASS_COUNT, IMAGE_PX, STRIDE_PX, MAX_DETECTIONS = 2, 32, 4, 5
type Objects = dict[str, Tensor]
"""One image's `boxes` as (left, top, right, bottom), `labels` and, for detections, `scores`."""


def draw_sample() -> tuple[Tensor, Objects]:
    """Return a noisy image of one or two boxes, each in the channel of its class."""
    labels = torch.randperm(CLASS_COUNT)[: torch.randint(1, CLASS_COUNT + 1, ())]
    corners = torch.randint(IMAGE_PX - 12, (len(labels), 2))
    boxes = torch.cat([corners, corners + torch.randint(7, 13, corners.shape)], 1)
    image = 0.1 * torch.randn(3, IMAGE_PX, IMAGE_PX)
    for label, (left, top, right, bottom) in zip(labels, boxes.tolist(), strict=True):
        image[label, top:bottom, left:right] += 1
    return image, {"boxes": boxes.float(), "labels": labels}


class Detector(nn.Module):
    """Each grid cell predicts which classes have a centre in it, and the distances to that box's edges."""

    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(32, CLASS_COUNT + 4, 3, padding=1))
        centres = torch.arange(STRIDE_PX / 2, IMAGE_PX, STRIDE_PX)
        self.register_buffer("centres", torch.cartesian_prod(centres, centres).flip(1))

    def forward(self, images: list[Tensor], targets: list[Objects] | None = None) -> dict[str, Tensor] | list[Objects]:
        logits, offsets = self.layers(torch.stack(images)).flatten(2).mT.split([CLASS_COUNT, 4], -1)
        distances = STRIDE_PX * (1 + offsets)
        boxes = torch.cat([self.centres - distances[..., :2], self.centres + distances[..., 2:]], -1)
        if self.training:
            return self.compute_losses(logits, boxes, targets)
        grid = logits.mT.unflatten(2, (IMAGE_PX // STRIDE_PX, -1))
        is_peak = (grid == functional.max_pool2d(grid, 3, 1, 1)).flatten(2).mT  # in place of non-maximum suppression
        scores, indices = (logits.sigmoid() * is_peak).flatten(1).topk(MAX_DETECTIONS)
        return [
            {"boxes": image_boxes[top // CLASS_COUNT], "labels": top % CLASS_COUNT, "scores": image_scores}
            for image_boxes, top, image_scores in zip(boxes, indices, scores, strict=True)
        ]

    def compute_losses(self, logits: Tensor, boxes: Tensor, targets: list[Objects]) -> dict[str, Tensor]:
        images = torch.cat([torch.full_like(target["labels"], index) for index, target in enumerate(targets)])
        true_boxes, labels = (torch.cat([target[key] for target in targets]) for key in ("boxes", "labels"))
        cells = torch.cdist((true_boxes[:, :2] + true_boxes[:, 2:]) / 2, self.centres).argmin(1)
        is_centre = torch.zeros_like(logits)
        is_centre[images, cells, labels] = 1
        return {
            "classes": functional.binary_cross_entropy_with_logits(logits, is_centre, reduction="sum") / len(labels),
            "boxes": functional.l1_loss(boxes[images, cells], true_boxes),
        }


def compute_iou(box: Tensor, boxes: Tensor) -> Tensor:
    overlap = (torch.minimum(box[2:], boxes[:, 2:]) - torch.maximum(box[:2], boxes[:, :2])).clamp_min(0).prod(1)
    return overlap / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - overlap)


def compute_average_precision(detections: list[Objects], targets: list[Objects], label: int) -> float:
    """Return the area under the interpolated precision-recall curve at an IoU of 0.5, as in Pascal VOC."""
    matches = []
    for detected, target in zip(detections, targets, strict=True):
        true_boxes, matched = target["boxes"][target["labels"] == label], set()
        scores, boxes = (detected[key][detected["labels"] == label] for key in ("scores", "boxes"))
        for index in scores.argsort(descending=True):
            iou = compute_iou(boxes[index], true_boxes)
            is_match = bool((iou >= 0.5).any()) and int(iou.argmax()) not in matched
            matched |= {int(iou.argmax())} if is_match else set()
            matches.append((float(scores[index]), is_match))
    hits = torch.tensor([float(is_match) for _, is_match in sorted(matches, key=lambda match: -match[0])])
    precision = (hits.cumsum(0) / torch.arange(1, len(hits) + 1)).flip(0).cummax(0).values.flip(0)
    return float(precision @ hits) / sum(int((target["labels"] == label).sum()) for target in targets)


def compute_map(detections: list[Objects], targets: list[Objects]) -> float:
    labels = torch.cat([target["labels"] for target in targets]).unique().tolist()
    return sum(compute_average_precision(detections, targets, label) for label in labels) / len(labels)


def collate_samples(samples: list[tuple[Tensor, Objects]]) -> tuple[list[Tensor], list[Objects]]:
    return [image for image, _ in samples], [objects for _, objects in samples]


def task(fleet: Fleet) -> Task:
    train, test = ([draw_sample() for _ in range(count)] for count in (100 * fleet.nodes, 100))
    return Task(Detector(), train, test, loss="model", metrics={"mAP": compute_map}, collate=collate_samples)
