"""The command of the Kubeflow container components."""

import click

from mldpfs.cli.output import print_line


@click.command("kfp")
@click.argument("step", type=click.Choice(["import", "split", "package", "export"]))
@click.argument("executor_input")
def kfp(step: str, executor_input: str) -> None:
    """Run a step of a Kubeflow or Vertex pipeline, from its executor input (JSON)."""
    from mldpfs.pipelines.kfp.steps import run_step

    print_line(run_step(step, executor_input))


COMMANDS = [kfp]
