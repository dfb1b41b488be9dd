"""`export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.options import assignments
from zoo_bridge.cli.output import show

if TYPE_CHECKING:
    import onnx


def export(
    source: shared_options.Source,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path(
        "agent.onnx"
    ),
    game: shared_options.SourceGame = None,
    options: shared_options.GameOptions = None,
    policy: shared_options.PolicyId = None,
    side: Annotated[
        str | None, typer.Option(metavar="NAME", help="The side, where the sides differ.")
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The one agent. Default: all that the policy plays."),
    ] = None,
    other_game: shared_options.OtherGame = False,
    overwrite: shared_options.Overwrite = False,
    as_json: shared_options.AsJson = False,
) -> None:
    """Write a policy as an ONNX file, which plays without this package."""
    game_options = assignments(options)
    from zoo_bridge.export import export_onnx

    model = export_onnx(
        source,
        out,
        game,
        options=game_options,
        policy=policy,
        side=side,
        agent=agent,
        other_game=other_game,
        overwrite=overwrite,
    )
    ports = {
        "inputs": {port.name: _type_of(port) for port in model.graph.input},
        "outputs": {port.name: _type_of(port) for port in model.graph.output},
    }
    rows = {
        kind: ", ".join(f"{name} {text}" for name, text in own.items())
        for kind, own in ports.items()
    }
    show({"file": str(out), **ports}, {"file": out, **rows}, as_json, model.doc_string.splitlines())


def _type_of(port: "onnx.ValueInfoProto") -> str:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = port.type.tensor_type
    sizes = (str(axis.dim_param or axis.dim_value or "any") for axis in tensor.shape.dim)
    return f"{tensor_dtype_to_np_dtype(tensor.elem_type)}[{', '.join(sizes)}]"
