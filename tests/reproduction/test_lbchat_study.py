"""The study's arithmetic, on made-up runs, and a tiny real study."""

import json
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

import fleetlearn
from fleetlearn.closed_loop.scores import TASKS, DriveScore
from fleetlearn.experiment.entries import entries
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.reproduction.lbchat import experiments
from fleetlearn.reproduction.lbchat import published as lbchat
from fleetlearn.reproduction.lbchat.claims import claims
from fleetlearn.reproduction.lbchat.findings import Findings, tables


def test_every_variant_names_real_settings():
    for variant in lbchat.VARIANTS.values():
        (entry,) = entries([variant.method], Scenario(methods={variant.method: variant.settings}), str)
        assert variant.settings.items() <= entry.settings()[entry.name].items()


def test_figures_are_pooled_over_seeds_and_set_beside_the_papers(small):
    real = fleetlearn.run(method="local", set=small)
    uploads = ["0,model,delivered"] * 7 + ["0,model,lost"] * 3
    (real.out / "ledger.csv").write_text("\n".join(["sender,content,outcome", *uploads, ",model,delivered"]))

    def result(name):
        slower = 2 if name == "sco" else 1
        curve = [{"time_s": t, "loss": 100 - t / slower, "bytes_sent": 0} for t in range(0, 81, 10)]
        return real.model_copy(update={"curve": curve})

    def score(arrived):
        outcomes = dict.fromkeys(TASKS, ["arrived"] * arrived + ["too_slow"] * (10 - arrived))
        return DriveScore(driver="models", method="m", seed=0, route_seed=0, density=1, outcomes=outcomes, replay={})

    keys = [(name, lossy) for name in lbchat.VARIANTS for lossy in (False, True)]
    findings = Findings(
        {key: [result(key[0])] * 2 for key in keys}, {key: [score(9 - 2 * key[1]), score(5)] for key in keys}
    )
    shown = tables(findings.values())

    assert shown["Table III: driving success with wireless loss"][-1]["dense"] == "60 (0-100) [74]"
    assert shown["Table II: driving success without wireless loss"][0]["normal"] == "70 (0-100) [94]"
    assert shown["Models received under wireless loss"][-1] == {"method": "LbChat", "ours": "70%", "published": "87%"}
    assert findings.values()["sco_slowdown"] == {"lossless": 2, "lossy": 2}

    leads = {"dfl-dds": (5, 5), "powerloss": (0, 0), "rsu-l": (-1, -1), "coreset-15": (0, 3), "proxskip": (0, 0)}
    for name, (first, second) in leads.items():
        findings.scores[name, True] = [score(7 - first), score(5 - second)]
    found = {row["claim"]: row for row in claims(findings) if row["wireless_loss"]}
    assert found["drives above coresets of 15 (points)"]["ours"][1:] == pytest.approx(
        ttest_rel([70, 50], [70, 20]).confidence_interval()
    )
    verdicts = [found[f"drives {text} (points)"]["verdict"] for text in ("above DFL-DDS", "above DP", "near RSU-L")]
    assert verdicts == ["holds", "fails", "fails"]
    assert found["drives near ProxSkip (points)"]["verdict"] == "holds"
    assert found["drives above coresets of 15 (points)"]["verdict"] == "undecided"


def test_a_study_writes_its_report_and_goes_on_where_it_stopped(monkeypatch):
    tiny = experiments.Scale({"duration": 8, "world.vehicles": 3, "world.pedestrians": 0, "task.drive_s": 10}, 1, 1)
    monkeypatch.setattr(experiments, "QUICK", tiny)
    monkeypatch.setattr(experiments, "FILES", {k: v for k, v in experiments.FILES.items() if v[0] in ("lbchat", "sco")})
    for name in list(lbchat.VARIANTS)[:-1]:
        if name != "lbchat":
            monkeypatch.delitem(lbchat.VARIANTS, name)
    monkeypatch.setattr("fleetlearn.reproduction.lbchat.findings.FIGURES", lbchat.FIGURES[2:])
    monkeypatch.setattr("fleetlearn.reproduction.lbchat.findings.TABLES", {"III": "", "VII": ""})

    def stop_halfway(work, done):
        if (work, done) == ("experiments", 0.25):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fleetlearn.reproduce("lbchat", quick=True, out="out", progress=stop_halfway)
    made = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*.json")}
    values = fleetlearn.reproduce("lbchat", quick=True, out="out")

    assert len(made) >= 3
    assert made == {path: path.stat().st_mtime_ns for path in made}
    assert len(json.loads(json.dumps(values, allow_nan=False))["success"]) == 4 * 5
    assert "Figure 3b" in Path(values["report"]).read_text()
