"""`dashboard`: TensorBoard over every run in `log_dir`, reachable from this machine only."""

import logging
import sys
import time
import webbrowser
from pathlib import Path

from tensorboard.program import TensorBoard, TensorBoardServerException

from cpc_speech.configs.schema import Config
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")


def run(config: Config) -> None:
    if not Path(config.log_dir).is_dir():
        raise InputError(f"log_dir {config.log_dir} does not exist")
    board = TensorBoard()
    board.configure(logdir=config.log_dir, host="127.0.0.1", port=config.port, load_fast="false")
    try:
        url = board.launch()
    except TensorBoardServerException as error:
        raise InputError(f"{error.msg}. Set port") from None
    log.info("TensorBoard is at %s (Ctrl-C stops it)", url)
    if sys.stdout.isatty():
        webbrowser.open(url)
    while True:
        time.sleep(3600)
