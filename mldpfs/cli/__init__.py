"""The command line.

A command parses, calls the Python API and prints. It imports what is slow (Arrow, NumPy) inside its own body.
"""

from importlib import import_module
from pkgutil import iter_modules

import click

from mldpfs.cli import commands
from mldpfs.cli.errors import ErrorReportingGroup


@click.group(
    cls=ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
)
@click.version_option(package_name="mldpfs")
def main() -> None:
    """Versioned training data in a plain bucket: mount it, or stream it into PyTorch and TensorFlow.

    A REF is [STORE/]NAME[:PART][@VERSION], such as s3://bucket/ml/pets@1.2.0, ./store/pets or pets@1.
    """


for _module in iter_modules(commands.__path__):
    for _command in getattr(import_module(f"mldpfs.cli.commands.{_module.name}"), "COMMANDS", ()):
        main.add_command(_command)
