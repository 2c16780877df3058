from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

from fleetlearn import InputError, Method, Task
from fleetlearn.learning import evaluation
from tests.tasks.plain_loop import assert_matches_plain_loop, run_task

RNG = torch.Generator().manual_seed(0)
X, PIXELS = torch.randn(40, 6, generator=RNG), torch.randn(40, 6, 5, generator=RNG)
LABELS, PIXEL_LABELS = torch.arange(40) % 3, torch.randint(3, (40, 5), generator=RNG)
PROBABILITIES, CLASS_WEIGHTS = torch.randn(40, 3, generator=RNG).softmax(1), torch.tensor([5.0, 1, 2])
IS_IGNORED = torch.arange(5) < (torch.arange(40)[:, None] + 2) % 6


def compute_focal_loss(logits, labels, reduction="sum"):
    entropy = functional.cross_entropy(logits, labels, reduction="none")
    values = (1 - (-entropy).exp()) ** 2 * entropy
    return values if reduction == "none" else getattr(values, reduction)()


def compute_contrastive_loss(embeddings, anchors):
    return functional.cross_entropy(embeddings @ anchors.T + embeddings[:, :1].T, torch.arange(len(anchors)))


def compute_ctc_loss(logits, labels):
    lengths = torch.ones(len(labels), dtype=torch.long)
    return functional.ctc_loss(logits.permute(2, 0, 1).log_softmax(2), labels[:, None] % 2 + 1, 5 * lengths, lengths)


LOSSES = {
    "partial": (partial(functional.cross_entropy, weight=CLASS_WEIGHTS, label_smoothing=0.1), X, LABELS),
    "sum": (nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction="sum"), X, LABELS),
    "focal_sum": (compute_focal_loss, X, LABELS),
    "batchmean": (nn.KLDivLoss(reduction="batchmean"), X, PROBABILITIES),
    "soft_labels": (nn.CrossEntropyLoss(CLASS_WEIGHTS), X, PROBABILITIES),
    "pos_weight": (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), X, PROBABILITIES.round()),
    "ignore_255": (nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=255), PIXELS, PIXEL_LABELS.where(~IS_IGNORED, 255)),
    "masked_lambda": (lambda a, b: functional.cross_entropy(a, b), PIXELS, PIXEL_LABELS.where(~IS_IGNORED, -100)),
    "ctc": (compute_ctc_loss, PIXELS, LABELS),
    "contrastive": (compute_contrastive_loss, X, PROBABILITIES),
}


class PassThrough(Method):
    def loss(self, batch):
        return batch.mean()


def create_task(loss, inputs, targets, **fields):
    torch.manual_seed(0)
    samples = list(zip(inputs, targets, strict=True))
    return Task(nn.Linear(6, 3) if inputs.ndim == 2 else nn.Conv1d(6, 3, 1), samples, samples, loss, **fields)


@pytest.mark.parametrize(("method", "backend"), [("local", "auto"), ("local", "reference"), (PassThrough, "auto")])
@pytest.mark.parametrize("name", LOSSES)
def test_weights_and_reported_loss_match_plain_loop(small, monkeypatch, name, method, backend):
    loss, inputs, targets = LOSSES[name]
    if name != "contrastive":  # Only that loss depends on how the test set is batched.
        monkeypatch.setattr(evaluation, "_CPU_CHUNK_BYTES", 1)
    model, scores = assert_matches_plain_loop(
        small,
        create_task(loss, inputs, targets),
        lambda model, batch: loss(model(batch[0]), batch[1]),
        method,
        **{"training.backend": backend},
    )
    expected = loss(model(inputs), targets).item() / (len(inputs) if name.endswith("sum") else 1)
    assert scores["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["masked_lambda", "contrastive", "ignore_255"])
def test_lbchat_evaluates_any_loss_equally_on_any_job_count(small, name):
    first, second = (run_task(small, create_task(*LOSSES[name]), "lbchat", jobs, duration=10) for jobs in (1, 2))
    assert first.loss == second.loss < first.curve[0]["loss"]
    assert first.models_received


def test_accuracy_excludes_labels_that_a_lambda_ignores(small):
    def compute_loss(logits, labels):
        return functional.cross_entropy(logits, labels, ignore_index=255)

    task = create_task(compute_loss, X, LABELS.where(torch.arange(40) < 30, 255))
    model, scores = assert_matches_plain_loop(small, task, lambda model, batch: compute_loss(model(batch[0]), batch[1]))
    assert scores["accuracy"] == pytest.approx((model(X).argmax(1) == LABELS)[:30].float().mean().item(), abs=1e-4)


class SelfScoring(nn.Module):
    def __init__(self, pack_outputs):
        super().__init__()
        self.head, self.pack_outputs = nn.Linear(6, 3), pack_outputs

    def forward(self, x, mask=None, targets=None):
        logits = self.head(x)
        if targets is None:
            return logits
        return self.pack_outputs(logits, functional.cross_entropy(logits, targets), self.training)


@pytest.mark.parametrize(
    "pack_outputs",
    [
        lambda logits, loss, _: loss,
        lambda logits, loss, _: (loss, logits),
        lambda logits, loss, _: (logits, loss),
        lambda logits, loss, _: {"loss": loss, "logits": logits},
        lambda logits, loss, _: {"first": loss / 4, "second": 3 * loss / 4},
        lambda logits, loss, is_training: loss if is_training else logits,
    ],
    ids=["scalar", "loss_first", "loss_last", "loss_entry", "summed_dict", "training_only"],
)
def test_model_loss_is_trained_and_accuracy_comes_from_logits(small, pack_outputs):
    samples = list(zip(X, LABELS, strict=True))
    model, scores = assert_matches_plain_loop(
        small,
        Task(SelfScoring(pack_outputs), samples, samples, "model"),
        lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
    )
    expected = {
        "loss": functional.cross_entropy(model(X), LABELS),
        "accuracy": (model(X).argmax(1) == LABELS).sum() / 40,
    }
    assert scores == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-4)


def test_predictions_in_evaluation_mode_are_not_reported_as_losses(small):
    samples = list(zip(X, LABELS, strict=True))
    model = SelfScoring(lambda logits, loss, is_training: loss if is_training else logits[:, 0])
    result = run_task(small, Task(model, samples, samples, "model"))
    assert result.curve[0]["loss"] == pytest.approx(functional.cross_entropy(model(X), LABELS).item(), rel=1e-4)


def test_custom_loss_may_sum_the_dict_of_a_model_that_requires_targets(small):
    class Detector(nn.Linear):
        def forward(self, x, targets=None):
            logits = super().forward(x)
            return {"classes": functional.cross_entropy(logits, targets)} if self.training else list(logits)

    samples = list(zip(X, LABELS, strict=True))
    task = Task(Detector(6, 3), samples, samples, lambda losses, _targets: 2 * sum(losses.values()))
    model, scores = assert_matches_plain_loop(small, task, lambda model, batch: 2 * model(*batch)["classes"])
    assert scores["loss"] == pytest.approx(2 * model.train()(*default_collate(samples))["classes"].item(), rel=1e-4)


def test_model_without_a_loss_is_rejected(small):
    samples = list(zip(X, LABELS, strict=True))
    with pytest.raises(InputError, match="holds no loss"):
        run_task(small, Task(SelfScoring(lambda logits, *_: logits), samples, samples, "model"))
