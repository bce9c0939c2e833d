"""The package's logger. Every log line passes through `redact`."""

import logging
import sys

from .credentials import redact


class _Console(logging.Handler):
    """Writes to stderr until the application sets up logging of its own, and after that what its filters turn away.

    Frameworks filter for their own name. To silence this logger, set its level.
    """

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logging.getLogger().handlers
        # A filter against repeats must not have seen the real record.
        probe = logging.makeLogRecord({**vars(record), "msg": str(record.created)})
        if not handlers or not all(each.filter(probe) for each in handlers):
            label = "warning: " if record.levelno == logging.WARNING else ""
            print(f"[fsdp2-ext] {label}{self.format(record)}", file=sys.stderr, flush=True)


def _without_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


logger = logging.getLogger("accelerate_fsdp2_ext")
if type(logger) is not logging.Logger:  # a framework's class, which filters in the same way
    logger.filters.clear()
logger.addFilter(_without_secrets)
logger.addHandler(_Console())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
