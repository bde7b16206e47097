"""Console output of the library's log records."""

import logging

from tqdm import tqdm

LOGGER_NAMES = ("nnunetv2_transrender", "dataset_conversion")


class ConsoleHandler(logging.Handler):
    """Writes each message to the current standard output, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Write the message of `record`, and flush it so that a cluster job's log file stays current."""
        with tqdm.external_write_mode():
            print(self.format(record), flush=True)


_HANDLER = ConsoleHandler()


def configure_logging() -> None:
    """Send both packages' records of level INFO and above to standard output. Repeated calls add no handler."""
    for name in LOGGER_NAMES:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.addHandler(_HANDLER)
