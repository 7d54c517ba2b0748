"""`ckptlaunch models`"""

import click

from ckptlaunch.cli.screen import Screen, count_text
from ckptlaunch.models.catalogue import CATALOGUE
from ckptlaunch.models.resolve import find_model


@click.command()
def models() -> None:
    """List the models that plan offline, with no token."""
    shapes = [find_model(name) for name in CATALOGUE]
    rows = [
        (shape.name, count_text(shape.parameters), str(len(shape.blocks)), shape.model_type)
        for shape in shapes
    ]
    screen = Screen()
    screen.table(("model", "parameters", "layers", "family"), rows, right=(1, 2))
    screen.line("Instruct and chat variants work too. Any other model is read from the hub or a folder.")
