"""Reporting of errors and warnings on the command line, and the exit status."""

import logging
import os
import signal
import sys
from typing import Any

import click

from mldpfs.cli.flag_names import translate_keywords
from mldpfs.cli.output import print_message
from mldpfs.errors import MldpfsError
from mldpfs.runtime.environment import read_variable


class _StderrHandler(logging.Handler):
    """Prints each warning as one line, with flags in place of Python keywords."""

    def __init__(self, context: click.Context) -> None:
        super().__init__(logging.WARNING)
        self._context = context

    def emit(self, record: logging.LogRecord) -> None:
        print_message(f"{record.levelname.capitalize()}: {translate_keywords(record.getMessage(), self._context)}")


class ErrorReportingGroup(click.Group):
    """A command group that prints an expected error as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        handler = _StderrHandler(ctx)
        logging.getLogger("mldpfs").addHandler(handler)
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails too
            ctx.exit(128 + signal.SIGPIPE)
        except KeyboardInterrupt:
            print_message("Interrupted.")
            ctx.exit(128 + signal.SIGINT)
        except (MldpfsError, OSError) as error:
            if read_variable("MLDPFS_TRACEBACK"):
                raise
            print_message(f"Error: {translate_keywords(str(error), ctx)}")
            ctx.exit(1)
        finally:
            logging.getLogger("mldpfs").removeHandler(handler)
