import json
from pathlib import Path

import fleetlearn


def test_all_the_papers_figures_are_drawn_and_can_be_drawn_again():
    Path("out").mkdir()
    Path("out/figures.json").write_text("[]")
    values = json.loads(json.dumps(fleetlearn.reproduce("selection", quick=True, out="out"), allow_nan=False))
    page = Path(values["report"]).read_text()
    assert all(f"Figure {number}" in page for number in range(2, 11))
    assert json.loads(Path("out/figures.json").read_text()) == values["figures"]
    selection = values["figures"][4]["series"]
    assert all(ours <= min(others) + 1e-9 for ours, *others in zip(*selection.values(), strict=True))
    proposed, aos, ros, nos = values["figures"][5]["series"]["worst"]
    assert proposed < ros < aos < nos
