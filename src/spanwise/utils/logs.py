"""The `spanwise` logger, which prints to standard error until the application sets up logging."""

import functools
import logging
import sys


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr)


logger = logging.getLogger("spanwise")
_handler = _FallbackHandler()
_handler.setFormatter(logging.Formatter("%(levelname)s spanwise: %(message)s"))
logger.addHandler(_handler)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@functools.lru_cache(maxsize=4096)
def warn_once(message: str, *values: str) -> None:
    """Logs a warning unless it was logged before. The caller cuts users' text short, since `values` are kept."""
    logger.warning(message, *values)
