"""Results for a paper and for pandas: tidy tables, CSV, LaTeX, PDF and SVG."""

import re
from pathlib import Path
from typing import Any

from fleetlearn.experiment.folder import EXPORTS, NODES, read_rows, write_table
from fleetlearn.files import replacing
from fleetlearn.report.page import Report
from fleetlearn.report.summary import Summary

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # which, like a star, would be an option of the row's end before it
    "*": "{*}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "\n": " ",
}


def tidy(summary: Summary) -> dict[str, list[dict[str, Any]]]:
    tables: dict[str, list[dict[str, Any]]] = {"summary": summary.rows, "runs": [], "curves": [], "nodes": []}
    for run in summary.results:
        head = {"method": run.method, **run.sweep, "seed": run.seed}
        values = run.model_dump(mode="json", exclude={"error"})
        flat = {name: value for name, value in values.items() if not isinstance(value, list | dict)}
        tables["runs"].append(head | flat | run.metrics | {"resumed": bool(run.resumed_s)})
        tables["curves"] += [head | point | head for point in run.curve]
        tables["nodes"] += [head | _typed(row) | head for row in read_rows(run.out / NODES)]
    return tables


def export(report: Report) -> list[Path]:
    from fleetlearn.report.drawing import draw  # Matplotlib is slow to import

    figures, tables = (report.folder / name for name in EXPORTS)
    written = []
    for place in (figures, tables):
        place.mkdir(exist_ok=True)
    for name, rows in tidy(report.summary).items():
        written.append(tables / f"{name}.csv")
        with replacing(written[-1]) as draft:
            write_table(draft, rows)
    for title, cells in report.summary.tables().items():
        written.append(tables / f"{'target' if title.startswith('To reach') else _stem(title)}.tex")
        with replacing(written[-1]) as draft:
            draft.write_text(latex(title, cells), encoding="utf-8")
    for chart in report.charts():
        stem = _stem(chart["title"]) + (f"-point{chart['point'] + 1}" if chart.get("at") else "")
        written += [figures / f"{stem}.{suffix}" for suffix in ("pdf", "svg")]
        with replacing(written[-2]) as pdf, replacing(written[-1]) as svg:
            draw(chart, pdf, svg)
    return written


def latex(title: str, rows: list[dict[str, str]]) -> str:
    """A `tabular` for `\\input`, which needs no package."""

    def escaped(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    head, *body = (" & ".join(map(escaped, cells)) + r" \\" for cells in (rows[0], *(row.values() for row in rows)))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([f"% {escaped(title)}", begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def _typed(row: dict[str, str]) -> dict[str, Any]:
    texts = ("name", "group")
    return {name: cell if name in texts else int(cell) if cell.isdigit() else float(cell) for name, cell in row.items()}


def _stem(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower()).strip("-")[:100]
