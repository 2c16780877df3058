from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import default_collate

from fleetlearn import InputError, Task
from fleetlearn.learning import evaluation
from tests.tasks.plain_loop import assert_matches_plain_loop, run_task

X, LABELS = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 3
PAIRS = list(zip(X, LABELS, strict=True))


@dataclass
class Features:
    values: torch.Tensor


class Keywords(nn.Linear):
    def forward(self, image, scale=1):
        return super().forward(scale * image)


class Wrapper(nn.Linear):
    def forward(self, *args, **kwargs):
        return super().forward(args[0] if args else kwargs["image"])


class Unpacking(nn.Linear):
    def __init__(self, unpack):
        super().__init__(6, 3)
        self.unpack = unpack

    def forward(self, item):
        return super().forward(self.unpack(item))


def collate_dict(pairs, **entries):
    return dict(zip(("image", "label"), default_collate(pairs), strict=True)) | entries


def create_collator(convert):
    return lambda pairs: (convert(default_collate(pairs)[0]), default_collate(pairs)[1])


FORMATS = {
    "keywords_without_unused_entry": (Keywords(6, 3), lambda pairs: collate_dict(pairs, name=["a"] * len(pairs))),
    "variadic_keywords": (Wrapper(6, 3), collate_dict),
    "only_entry": (nn.Linear(6, 3), collate_dict),
    "whole_dict": (Unpacking(lambda batch: batch["image"]), collate_dict),
    "dict_in_tuple": (Unpacking(lambda batch: batch["item"]), create_collator(lambda x: {"item": x})),
    "dataclass": (Unpacking(lambda batch: batch.values), create_collator(Features)),
    "sparse": (Unpacking(torch.Tensor.to_dense), create_collator(torch.Tensor.to_sparse)),
    "packed": (Unpacking(lambda batch: batch.data), create_collator(lambda x: pack_sequence(list(x[:, None])))),
}


@pytest.mark.parametrize("name", FORMATS)
def test_batch_format_matches_plain_loop(small, name):
    def compute_loss(model, x, labels):
        return functional.cross_entropy(functional.linear(x, model.weight, model.bias), labels)

    model, collate = FORMATS[name]
    task = Task(model, PAIRS, PAIRS, collate=collate)
    model, scores = assert_matches_plain_loop(small, task, lambda model, _: compute_loss(model, X[:1], LABELS[:1]))
    assert scores["loss"] == pytest.approx(compute_loss(model, X, LABELS).item(), rel=1e-4)


def test_error_for_a_dict_names_the_shape_mismatch_of_its_only_entry(small):
    with pytest.raises(InputError, match="shapes cannot be multiplied"):
        run_task(small, Task(nn.Linear(5, 3), PAIRS, PAIRS, collate=collate_dict))


class Tagger(nn.Embedding):
    def forward(self, input_ids=None, attention_mask=None, labels=None):
        logits = super().forward(input_ids)
        return {"loss": functional.cross_entropy(logits.mT, labels), "logits": logits}


def test_padded_dicts_give_exact_loss_and_metric_across_batches(small, monkeypatch):
    def collate(rows):
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp_min(0), "attention_mask": labels >= 0, "labels": labels}

    def compute_token_accuracy(outputs, labels):
        return (outputs["logits"].argmax(-1) == labels)[labels != -100].float().mean()

    monkeypatch.setattr(evaluation, "_MAX_REDUCED_CHUNK_SIZE", 3)
    rows = [torch.arange(1 + index % 7) % 5 for index in range(40)]
    task = Task(Tagger(5, 5), rows, rows, metrics={"tokens": compute_token_accuracy}, collate=collate)
    model, scores = assert_matches_plain_loop(small, task, lambda model, batch: model(**batch)["loss"])
    outputs = model(**(batch := collate(rows)))
    expected = {"loss": outputs["loss"].item(), "tokens": compute_token_accuracy(outputs, batch["labels"]).item()}
    assert scores == pytest.approx(expected, rel=1e-4)


def test_dataset_metric_distinguishes_sample_lists_from_heads(small, monkeypatch):
    class TwoHeads(nn.Linear):
        def forward(self, x):
            return [logits := super().forward(x), logits.T]

    class CheckedMetric:
        def update(self, outputs, targets):
            assert torch.equal(outputs[0], outputs[1].T) and len(outputs[0]) == len(targets)
            self.total = sum(target["label"] for target in targets)

        def compute(self):
            return {"total": self.total}

    def collate(pairs):
        return default_collate(pairs)[0], tuple({"label": label} for _, label in pairs)

    monkeypatch.setattr(evaluation, "_MAX_REDUCED_CHUNK_SIZE", 2)  # as many samples as heads
    task = Task(TwoHeads(6, 3), PAIRS, PAIRS, lambda outputs, _: outputs[0].mean(), {"total": CheckedMetric()}, collate)
    assert run_task(small, task).metrics["total"] == LABELS.sum()


def test_graph_batches_may_have_more_labels_than_samples(small):
    def collate(graphs):
        return tuple(map(torch.cat, zip(*graphs, strict=True)))

    graphs = [(X[: 1 + index % 4], LABELS[: 1 + index % 4]) for index in range(40)]
    task = Task(nn.Linear(6, 3), graphs, graphs, collate=collate)
    model, scores = assert_matches_plain_loop(
        small, task, lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1])
    )
    x, labels = collate(graphs)
    assert scores["loss"] == pytest.approx(functional.cross_entropy(model(x), labels).item(), rel=1e-4)
    assert scores["accuracy"] == pytest.approx((model(x).argmax(1) == labels).float().mean().item())
    assert run_task(small, task, "lbchat", duration=10).models_received
