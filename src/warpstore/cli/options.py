"""Options that several commands take."""

from typing import Annotated

import typer

DeviceName = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="NAME",
        help="cpu, cuda or cuda:N. Default: WARPSTORE_DEVICE, else the GPU if there is one.",
    ),
]
