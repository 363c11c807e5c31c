"""The ``modegraft`` command."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

from modegraft import api
from modegraft.errors import InputError, ModegraftWarning, check_installed
from modegraft.files.recording import Choices
from modegraft.model import ModalModel
from modegraft.registry import registry

app = typer.Typer(
    help="Koopman observability and stable modal bottlenecks for PyTorch dynamics models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

MODEL, REPORT, MODES, SHAPES = "model.safetensors", "report.html", "modes.csv", "shapes.csv"


def _option(text: str, metavar: str = "NAME", panel: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


@app.command()
def fit(
    file: Annotated[
        Path,
        typer.Argument(exists=True, dir_okay=False, help="NumPy, MATLAB, NetCDF, HDF5 or CSV."),
    ],
    out: Annotated[Path | None, _option("For the results. By default a new one.", "FOLDER")] = None,
    values: Annotated[list[str] | None, _option("An array or column. Repeatable.")] = None,
    time: Annotated[str | None, _option("The array or column of times.")] = None,
    dt: Annotated[float | None, _option("Or the time between frames.", "STEP")] = None,
    inputs: Annotated[list[str] | None, _option("Known forcing. Repeatable.")] = None,
    modes: Annotated[int | None, _option("A limit on the number of modes.", "N")] = None,
    time_axis: Annotated[int | None, _option("Counted from 0.", "AXIS", "Arrays")] = None,
    batch_axis: Annotated[int | None, _option("Runs over trajectories.", "AXIS", "Arrays")] = None,
    coords: Annotated[list[str] | None, _option("Repeatable, or none.", panel="Arrays")] = None,
    weights: Annotated[str | None, _option("Quadrature weights.", panel="Arrays")] = None,
    encoding: Annotated[str, _option("By default UTF-8.", panel="Tables")] = "utf-8",
    decimal: Annotated[str | None, _option("Where 1,234 is ambiguous.", "MARK", "Tables")] = None,
    date_format: Annotated[str | None, _option("Such as %d/%m/%Y.", "FORMAT", "Tables")] = None,
) -> None:
    """Find the modes in a data file. Write the model, an HTML report and the table as CSV."""
    from modegraft.files.formats import opened

    with _plain_messages():
        choices = Choices(
            values=tuple(values or ()),
            time=time,
            dt=dt,
            time_axis=time_axis,
            batch_axis=batch_axis,
            coords=tuple(coords or ()),
            weights=weights,
            inputs=tuple(inputs or ()),
            encoding=encoding,
            decimal=decimal,
            date_format=date_format,
        )
        out = out or _new_folder(f"modegraft-{file.stem}")
        _check_outputs(out, file)
        with opened(file, choices) as recording:
            for argument, source in recording.sources.items():
                typer.echo(f"{argument + ':':<9}{source}")
            model = api.fit(**recording.arguments, modes="auto" if modes is None else modes)
        _write_results(model, out, file)


def _write_results(model: ModalModel, out: Path, file: Path) -> None:
    from modegraft.reports.fit import sensor_shapes, write_report
    from modegraft.reports.notebook import summary
    from modegraft.reports.tables import footnote, readable, write_csv

    modes = model.modes()
    typer.echo(f"\n{summary(model)}\n")
    if len(modes):
        typer.echo(f"{readable(modes).to_string()}\n{footnote(modes)}\n")
    _make_folder(out)
    model.save(out / MODEL)
    write_csv(modes.rename_axis("mode"), out / MODES)
    if model.labels.sensors:
        write_csv(sensor_shapes(model), out / SHAPES)
    write_report(model, out / REPORT, f"Modes of {file.name}")
    typer.echo(f"Model:  {out / MODEL}\nTable:  {out / MODES}\nReport: {out / REPORT}")


@app.command()
def plugins() -> None:
    """List the installed plugins and what each provides."""
    for plugin in registry().plugins:
        provides = ["adapter"] * plugin.adapts + [f"method {name}" for name in plugin.methods]
        status = f"skipped: {plugin.error}" if plugin.error else ", ".join(provides)
        typer.echo(f"{plugin.name:<12} {plugin.source:<30} {status}")


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the report.")] = Path("modegraft-demo"),
    seed: Annotated[int, typer.Option(min=0, help="Seeds the data and the weights.")] = 0,
    effort: Annotated[float, typer.Option(min=0, max=100, help="Below 1, a smoke test.")] = 1.0,
) -> None:
    """Train a neural ODE and an FNO, with and without modegraft, and write an HTML report."""
    with _plain_messages():
        check_installed("The demo", "all", "torchdyn", "neuralop")
        _make_folder(out)
    from modegraft.experiments.demo import run_demo

    comparisons, report = run_demo(out, seed, effort)
    for comparison in comparisons:
        typer.echo(f"\n{comparison.title}: relative error on held-out data")
        typer.echo(comparison.table().to_string(float_format="{:.3f}".format))
    typer.echo(f"\nReport: {report}")


class Experiment(StrEnum):
    TORUS = "torus"
    BEAM = "beam"


@app.command()
def reproduce(
    experiment: Experiment,
    out: Annotated[Path | None, typer.Option(help="By default modegraft-EXPERIMENT.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="By default 10 or 5.")] = None,
    effort: Annotated[float, typer.Option(min=0, max=100, help="Below 1, a smoke test.")] = 1.0,
) -> None:
    """Run the reference experiment of the regularizer (torus) or of the bottleneck (beam)."""
    out = out or Path(f"modegraft-{experiment}")
    with _plain_messages():
        _make_folder(out)
    module = import_module(f"modegraft.experiments.{experiment}")
    typer.echo(module.reproduce(out, seeds or (10 if experiment == "torus" else 5), effort))
    typer.echo(f"\nReport: {out / 'report.html'}")


def _new_folder(name: str) -> Path:
    """A folder that does not exist yet, so that no earlier result is lost."""
    folders = (Path(name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(folder for folder in folders if not folder.exists())


def _check_outputs(folder: Path, file: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is a file, or is read-only. Pass another folder as --out.")
    for name in MODEL, REPORT, MODES, SHAPES:
        if (folder / name).exists() and (folder / name).samefile(file):
            raise InputError(f"{folder / name} would overwrite the input. Pass another --out.")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {folder} cannot be a folder: {error.strerror}.") from error


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Show warnings, bad input and failures of the disk without any source code."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", ModegraftWarning)
        warnings.showwarning = lambda message, *_: typer.echo(f"Warning: {message}", err=True)
        try:
            yield
        except (InputError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from error
