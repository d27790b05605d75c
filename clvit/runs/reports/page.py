"""Writes a report: one self-contained HTML page, and its tables and figures as files."""

import base64
import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from clvit.errors import UserError, did_you_mean
from clvit.runs.reports import costs, figures, formats, league, pictures, style, tables
from clvit.runs.reports.formats import Table
from clvit.runs.reports.runs import Protocol, Run, Variant, find, group
from clvit.runs.reports.style import Drawing
from clvit.storage import files, outputs
from clvit.version import __version__

_INDEX = "index.html"
_WRITERS = {"md": formats.as_markdown, "csv": formats.as_csv, "tex": formats.as_latex}


def write_report(runs: Sequence[Run], out: Path, baseline: str = "") -> Path:
    """Writes `out`/index.html, tables/ and figures/, and returns the page's path.

    `baseline` is the label of the row that the others are held against.
    """
    protocols = group(runs)
    labels = [*dict.fromkeys(one.label for own in shown(protocols) for one in own.variants)]
    if baseline and baseline not in labels:
        raise UserError(
            f"--baseline={baseline} is none of: {'; '.join(labels)}."
            + did_you_mean(baseline, labels)
        )
    others: dict[str, bytes] = {}
    page = _render(protocols, baseline, others)
    outputs.replace(out, "report", {_INDEX: page.encode(errors="replace")} | others)
    return out / _INDEX


def run_page(workdir: Path) -> Path:
    """Returns the path of a finished run's own page, which it writes if that is not there."""
    if (page := workdir / "report.html").exists():
        return page
    runs = [dataclasses.replace(run, name=files.resolved(workdir).name) for run in find([workdir])]
    with files.writing_to(workdir):
        files.write_bytes(page, _render(group(runs)).encode(errors="replace"))
    return page


def _render(
    protocols: Sequence[Protocol], baseline: str = "", out: dict[str, bytes] | None = None
) -> str:
    """Returns the page, and adds its tables and figures to `out` as files, by name."""
    sections = []
    with style.drawing():
        for number, protocol in enumerate(shown(protocols), start=1):
            prefix = f"protocol{number}-" if len(protocols) > 1 else ""
            sections.append(_section(protocol, baseline, out, prefix))
        overview = _league(protocols, out) if league.is_wanted(protocols) else None
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("page.html")
    return page.render(
        league=overview, sections=sections, version=__version__, escape=templates.filters["escape"]
    )


def shown(protocols: Sequence[Protocol]) -> Sequence[Protocol]:
    """Returns the protocols with the labels that a report gives their variants."""
    return [*map(league.plainly_named, protocols)] if league.is_wanted(protocols) else protocols


def _league(protocols: Sequence[Protocol], out: dict[str, bytes] | None) -> dict[str, Any]:
    ranked = league.divisions(protocols)
    made = [table for table in (league.table(ranked), league.search_table(protocols)) if table.rows]
    return _exhibits(made, [costs.drawing(ranked)] if ranked else [], out, "")


def _section(
    protocol: Protocol, label: str, out: dict[str, bytes] | None, prefix: str
) -> dict[str, Any]:
    baseline = next((variant for variant in protocol.variants if variant.label == label), None)
    made, drawings = tables.tables(protocol, baseline), _drawings(protocol.variants, baseline)
    runs = [run for variant in protocol.variants for run in variant.runs]
    return _exhibits(made, drawings, out, prefix) | {
        "title": protocol.title,
        "other_code": sum(run.has_other_code for run in runs),
        "tasks": runs[0].results["tasks"] if len(runs) == 1 else [],
    }


def _exhibits(
    made: Sequence[Table], drawings: Iterable[Drawing], out: dict[str, bytes] | None, prefix: str
) -> dict[str, Any]:
    if out is not None:
        for table, (suffix, write) in itertools.product(made, _WRITERS.items()):
            out[f"tables/{prefix}{table.name}.{suffix}"] = write(table).encode(errors="replace")
    pngs = []
    for drawing in drawings:
        png = io.BytesIO()
        drawing.figure.savefig(png, format="png")
        if out is not None:
            drawing.figure.savefig(
                pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None}
            )
            stem = f"figures/{prefix}{drawing.name}"
            out |= {f"{stem}.png": png.getvalue(), f"{stem}.pdf": pdf.getvalue()}
        pngs.append(
            {
                "name": prefix + drawing.name,
                "caption": drawing.caption,
                "inches": drawing.figure.get_figwidth(),
                "png": base64.b64encode(png.getvalue()).decode(),
            }
        )
    return {"tables": made, "figures": pngs}


def _drawings(variants: Sequence[Variant], baseline: Variant | None) -> Iterator[Drawing]:
    yield from figures.comparisons(variants, baseline)
    for row, variant in enumerate(variants, start=1):
        for drawing in itertools.chain(figures.losses(variant), pictures.pictures(variant)):
            suffix = f"-{row}" if len(variants) > 1 else ""
            yield dataclasses.replace(drawing, name=drawing.name + suffix)
