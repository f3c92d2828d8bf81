"""Runs a command, and turns a user's mistake into one message and exit status 2."""

import errno
import logging
import os
import sys
from collections.abc import Sequence

from jaxrl_llm.cli import commands
from jaxrl_llm.cli.arguments import parse
from jaxrl_llm.cli.terminal import printable
from jaxrl_llm.errors import UserError
from jaxrl_llm.plan.slices import claim_gpu_memory


class _Messages(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress bar replaces it to keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(
            ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage()), file=sys.stderr
        )


def main(argv: Sequence[str] | None = None) -> int:
    logger = logging.getLogger("jaxrl_llm")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        claim_gpu_memory()
        status = getattr(commands, f"run_{arguments.command}")(arguments)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        if os.environ.get("JAXRL_TRACEBACK"):
            raise
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        print(
            printable(f"error: {error}") + ". Make room on the disk, and run the command again." * is_full,
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt:
        return 130
