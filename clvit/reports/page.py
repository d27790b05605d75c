"""Writes a report: one self-contained HTML page, and its tables and figures as files."""

import base64
import dataclasses
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

import clvit
from clvit import files
from clvit.errors import UserError, did_you_mean
from clvit.reports import figures, formats, pictures, style, tables
from clvit.reports.runs import Protocol, Run, Variant, find, group
from clvit.reports.style import Drawing

_WRITERS = {"md": formats.as_markdown, "csv": formats.as_csv, "tex": formats.as_latex}


def write_report(runs: Sequence[Run], out: Path, baseline: str = "") -> Path:
    """Writes `out`/index.html, tables/ and figures/, and returns the page's path.

    `baseline` is the label of the row that the others are held against.
    """
    protocols = group(runs)
    labels = [*dict.fromkeys(one.label for protocol in protocols for one in protocol.variants)]
    if baseline and baseline not in labels:
        raise UserError(
            f"--baseline={baseline} is none of: {'; '.join(labels)}."
            + did_you_mean(baseline, labels)
        )
    with files.writing_to(out):
        for folder in ("tables", "figures"):
            (out / folder).mkdir(exist_ok=True)
        (out / "index.html").write_bytes(_render(protocols, baseline, out).encode(errors="replace"))
    return out / "index.html"


def run_page(workdir: Path) -> Path:
    """Returns the path of a finished run's own page, which it writes if that is not there."""
    if (page := workdir / "report.html").exists():
        return page
    runs = [dataclasses.replace(run, name=workdir.resolve().name) for run in find([workdir])]
    with files.writing_to(workdir):
        files.write_bytes(page, _render(group(runs)).encode(errors="replace"))
    return page


def _render(protocols: Sequence[Protocol], baseline: str = "", out: Path | None = None) -> str:
    sections = []
    with style.drawing():
        for number, protocol in enumerate(protocols, start=1):
            prefix = f"protocol{number}-" if len(protocols) > 1 else ""
            sections.append(_section(protocol, baseline, out, prefix))
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template("page.html").render(sections=sections, version=clvit.__version__)


def _section(protocol: Protocol, label: str, out: Path | None, prefix: str) -> dict[str, Any]:
    baseline = next((variant for variant in protocol.variants if variant.label == label), None)
    made = tables.tables(protocol, baseline)
    if out:
        for table, (suffix, write) in itertools.product(made, _WRITERS.items()):
            path = out / "tables" / f"{prefix}{table.name}.{suffix}"
            path.write_bytes(write(table).encode(errors="replace"))
    shown = []
    for drawing in _drawings(protocol.variants, baseline):
        png = io.BytesIO()
        drawing.figure.savefig(png, format="png")
        if out:
            stem = out / "figures" / f"{prefix}{drawing.name}"
            stem.with_suffix(".png").write_bytes(png.getvalue())
            drawing.figure.savefig(
                pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None}
            )
            stem.with_suffix(".pdf").write_bytes(pdf.getvalue())
        shown.append(
            {
                "name": prefix + drawing.name,
                "caption": drawing.caption,
                "inches": drawing.figure.get_figwidth(),
                "png": base64.b64encode(png.getvalue()).decode(),
            }
        )
    runs = [run for variant in protocol.variants for run in variant.runs]
    return {
        "title": protocol.title,
        "tables": made,
        "figures": shown,
        "other_code": sum(run.has_other_code for run in runs),
        "tasks": runs[0].results["tasks"] if len(runs) == 1 else [],
    }


def _drawings(variants: Sequence[Variant], baseline: Variant | None) -> Iterator[Drawing]:
    yield from figures.comparisons(variants, baseline)
    for row, variant in enumerate(variants, start=1):
        for drawing in itertools.chain(figures.losses(variant), pictures.pictures(variant)):
            suffix = f"-{row}" if len(variants) > 1 else ""
            yield dataclasses.replace(drawing, name=drawing.name + suffix)
