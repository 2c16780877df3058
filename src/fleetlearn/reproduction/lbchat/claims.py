"""What the paper claims, and whether our runs bear it out.

Differences are paired by seed, and their intervals are Student's over the seeds.
"""

from statistics import fmean
from typing import Any, NamedTuple

from fleetlearn.report.statistics import mean_interval
from fleetlearn.reproduction.lbchat.findings import Findings
from fleetlearn.reproduction.lbchat.published import SCO_SLOWDOWN, VARIANTS

NEAR_POINTS = 5
"""The paper calls success rates alike that differ by up to so much."""


class Claim(NamedTuple):
    text: str
    other: str
    """The variant that LbChat is set against."""
    is_near: bool = False


_AGAINST = (
    Claim("near ProxSkip", "proxskip", is_near=True),
    Claim("near RSU-L", "rsu-l", is_near=True),
    Claim("above DFL-DDS", "dfl-dds"),
    Claim("above DP", "powerloss"),
    Claim("above coresets of 1,500", "coreset-1500"),
    Claim("above coresets of 15", "coreset-15"),
    Claim("above equal ratios", "equal-compression"),
    Claim("above plain averages", "plain-average"),
    Claim("near SCO", "sco", is_near=True),
)


def claims(findings: Findings) -> list[dict[str, Any]]:
    """Each has `ours`, a mean and its interval, beside `published`, and a `verdict`."""
    rows = [_success(findings, claim, lossy) for claim in _AGAINST for lossy in (True, False)]
    for name, variant in VARIANTS.items():
        if variant.received_percent and name != "lbchat":
            lead = _paired(findings.received("lbchat"), findings.received(name), 100)
            published = (VARIANTS["lbchat"].received_percent or 0) - variant.received_percent
            text = f"receives more models than {variant.label} (points)"
            rows.append(_row(text, True, published, lead, _above(lead, published)))
    for lossy in (True, False):
        ratio = mean_interval(findings.sco_slowdowns(lossy))
        verdict = "holds" if ratio[1] >= SCO_SLOWDOWN else "fails" if ratio[2] < SCO_SLOWDOWN else "undecided"
        rows.append(_row("learns 1.5 to 1.8 times as fast as SCO", lossy, SCO_SLOWDOWN, ratio, verdict))
    return rows


def _success(findings: Findings, claim: Claim, lossy: bool) -> dict[str, Any]:
    """LbChat's lead in traffic, which is the mean of the normal and dense tasks."""
    names = "lbchat", claim.other
    rates = ([fmean(map(s.success, ("normal", "dense"))) for s in findings.scores[name, lossy]] for name in names)
    lead = _paired(next(rates), next(rates), 100)
    ours, theirs = ((VARIANTS[name].lossy if lossy else VARIANTS[name].lossless)[1][-2:] for name in names)
    published = fmean(ours) - fmean(theirs)
    verdict = _near(lead) if claim.is_near else _above(lead, published)
    own_loss, other_loss = ([run.loss or float("nan") for run in findings.results[name, lossy]] for name in names)
    row = _row(f"drives {claim.text} (points)", lossy, published, lead, verdict)
    return row | {"loss_lead_m": _paired(other_loss, own_loss)}


def _near(lead: tuple[float, float, float]) -> str:
    _, low, high = lead
    if low > -NEAR_POINTS and high < NEAR_POINTS:
        return "holds"
    return "fails" if high < -NEAR_POINTS or low > NEAR_POINTS else "undecided"


def _above(lead: tuple[float, float, float], published: float) -> str:
    _, low, high = lead
    if low > 0:
        return "holds" if high >= published else "holds, by less"
    return "fails" if high < published else "undecided"


def _paired(first: list[float], second: list[float], scale: float = 1) -> tuple[float, float, float]:
    return mean_interval([scale * (a - b) for a, b in zip(first, second, strict=True)])


def _row(claim: str, lossy: bool, published: float, ours: tuple[float, ...], verdict: str) -> dict[str, Any]:
    return {"claim": claim, "wireless_loss": lossy, "published": published, "ours": ours, "verdict": verdict}
