"""`ckptlaunch models`"""

import click

from ckptlaunch.cli.screen import Screen, count_text
from ckptlaunch.models.catalogue import CATALOGUE
from ckptlaunch.models.families import known_shape


@click.command()
def models() -> None:
    """List the models that plan offline, with no token."""
    shapes = filter(None, (known_shape(name, config) for name, config in CATALOGUE.items()))
    screen = Screen()
    screen.table(
        ("model", "parameters", "layers", "family"),
        [(s.name, count_text(s.parameters), str(len(s.blocks)), s.model_type) for s in shapes],
        right=(1, 2),
    )
    screen.line("Instruct and chat variants work too. Any other model is read from the hub or a folder.")
