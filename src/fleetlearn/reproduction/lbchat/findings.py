"""Our results for the LbChat paper's experiments, as rows and charts beside its own."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from fleetlearn.closed_loop.scores import TASKS, DriveScore
from fleetlearn.experiment.folder import LEDGER, read_rows
from fleetlearn.experiment.results import Result
from fleetlearn.report.charts import chart, mean_curve
from fleetlearn.report.drives import pooled_success
from fleetlearn.reproduction.lbchat.published import FIGURES, TABLES, VARIANTS


@dataclass(frozen=True)
class Findings:
    """Both are keyed by a variant's name and whether it had wireless loss, and hold one item for each seed."""

    results: dict[tuple[str, bool], list[Result]]
    scores: dict[tuple[str, bool], list[DriveScore]]

    def values(self) -> dict[str, Any]:
        """Every figure as a share from 0 to 1, beside the published one."""
        success = [
            {"table": table, "variant": variant.label, "wireless_loss": lossy, "task": task, "published": percent / 100}
            | dict(zip(("ours", "low", "high"), pooled_success(self.scores[name, lossy], task), strict=True))
            for name, variant in VARIANTS.items()
            for lossy, (table, published) in ((False, variant.lossless), (True, variant.lossy))
            for task, percent in zip(TASKS, published, strict=True)
        ]
        received = [
            {"variant": variant.label, "published": variant.received_percent / 100, "ours": fmean(self.received(name))}
            for name, variant in VARIANTS.items()
            if variant.received_percent
        ]
        slowdown = {"lossy" if lossy else "lossless": fmean(self.sco_slowdowns(lossy)) for lossy in (False, True)}
        return {"success": success, "models_received": received, "sco_slowdown": slowdown}

    def charts(self) -> list[dict[str, Any]]:
        return [
            chart({VARIANTS[name].label: self.results[name, lossy] for name in names}, "time_s", measure)
            | {"title": f"{figure}, {'with' if lossy else 'without'} wireless loss: {what}", "note": note}
            for figure, names, lossy, said in FIGURES
            for measure, what, note in (
                ("training_loss", "training loss", f"The paper: {said}"),
                ("loss", "held-out loss", "A node's training loss is on its own data, which a lone model fits best."),
            )
        ]

    def received(self, name: str) -> list[float]:
        """Each seed's share of models that arrived. A server's downloads are never lost, and don't count."""
        shares = []
        for run in self.results[name, True]:
            ledger = read_rows(run.out / LEDGER)
            sent = [row["outcome"] for row in ledger if row["content"] == "model" and row["sender"]]
            shares.append(sent.count("delivered") / max(1, len(sent)))
        return shares

    def sco_slowdowns(self, lossy: bool) -> list[float]:
        return list(map(_slowdown, self.results["sco", lossy], self.results["lbchat", lossy], strict=False))


def _slowdown(*runs: Result) -> float:
    """One run's time over another's, to the lowest held-out loss that both reach before the learning rate decays."""
    times_s = np.array(mean_curve([runs[0]], "time_s"), float)
    early = times_s <= times_s[-1] / 2
    best = [np.fmin.accumulate(np.array(mean_curve([run], "loss"), float)[early]) for run in runs]
    level = max(curve[-1] for curve in best)
    first_s, second_s = (np.interp(-level, -curve, times_s[early]) for curve in best)
    return float(first_s / second_s) if second_s > 0 else 1.0


def tables(values: dict[str, Any]) -> dict[str, list[dict[str, str]]]:
    """`Findings.values` as rows under their titles."""
    titled: dict[str, list[dict[str, str]]] = {}
    for number, subject in TABLES.items():
        rows: dict[str, dict[str, str]] = {}
        for cell in (cell for cell in values["success"] if cell["table"] == number):
            name = cell["variant"] + (
                "" if number in ("II", "III") else ", lossy" if cell["wireless_loss"] else ", lossless"
            )
            ours, low, high, published = (round(100 * cell[key]) for key in ("ours", "low", "high", "published"))
            rows.setdefault(name, {"method": name})[cell["task"].replace("_", " ")] = (
                f"{ours} ({low}-{high}) [{published}]"
            )
        titled[f"Table {number}: {subject}"] = list(rows.values())
    titled["Models received under wireless loss"] = [
        {"method": row["variant"], "ours": f"{row['ours']:.0%}", "published": f"{row['published']:.0%}"}
        for row in values["models_received"]
    ]
    titled["SCO's time over LbChat's, to one held-out loss"] = [
        {"radio": radio, "ours": f"{ratio:.2f}", "published": "1.5 to 1.8"}
        for radio, ratio in values["sco_slowdown"].items()
    ]
    if values.get("claims"):
        titled["The paper's claims, with 95% intervals over seeds. Driving is the mean of normal and dense"] = [
            {
                "LbChat": claim["claim"],
                "radio": "lossy" if claim["wireless_loss"] else "lossless",
                "published": f"{claim['published']:g}",
                "ours": "{:.1f} ({:.1f} to {:.1f})".format(*claim["ours"]),
                "verdict": claim["verdict"],
                "lower loss by (m)": "{:.3f} ({:.3f} to {:.3f})".format(*lead)
                if (lead := claim.get("loss_lead_m"))
                else "",
            }
            for claim in values["claims"]
        ]
    return titled
