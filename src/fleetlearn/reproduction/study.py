"""Running a paper's experiments in a folder, and writing their report."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from fleetlearn.errors import InputError, suggestion
from fleetlearn.experiment.folder import REPORT
from fleetlearn.files import PathLike, visible, whole_path
from fleetlearn.progress import Progress, silent
from fleetlearn.report.page import write_page

PAPERS = ("lbchat", "selection", "good")


def reproduce(
    paper: str,
    *,
    quick: bool = False,
    out: PathLike | None = None,
    data: Sequence[PathLike] = (),
    progress: Progress = silent,
) -> dict[str, Any]:
    """Run a paper's experiments, write their report, and return our figures beside the published ones.

    For GOOD, `data` names two image sets.
    """
    if paper.lower() not in PAPERS:
        raise InputError(f"{paper} is not a paper that can be reproduced. {suggestion(paper, PAPERS)}")
    if data and paper.lower() != "good":
        raise InputError(f"--data: only good takes image sets, and {paper} has data of its own. Leave it out.")
    options = {"data": list(map(whole_path, data))} if data else {}
    experiments = import_module(f"fleetlearn.reproduction.{paper.lower()}.experiments")
    folder = whole_path(out or f"runs/reproduce-{paper.lower()}{'-quick' * quick}")
    held = {path.name for path in visible(folder)} if folder.is_dir() else set()
    if folder.is_file() or held - {REPORT, *experiments.FILES} or held == {REPORT}:
        raise InputError(
            f"--out: {folder} already holds other files, and nothing is overwritten. Choose another folder."
        )
    values, charts = experiments.conduct(folder, quick, progress, **options)
    write_page(folder / REPORT, "reproduction.html", title=experiments.TITLE, charts=charts, **values)
    return {**values, "report": str(folder / REPORT)}
