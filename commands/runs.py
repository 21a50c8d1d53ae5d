"""`runs`, `dashboard` and `sync`: the runs in `log_dir`."""

import logging
import os
import sys
import time
import webbrowser
from pathlib import Path

from cpc_speech.configs.schema import Config
from cpc_speech.configs.values import as_list
from cpc_speech.model.errors import InputError
from cpc_speech.tracking.comparison.columns import Row
from cpc_speech.tracking.comparison.rows import compare_runs
from cpc_speech.tracking.comparison.tables import render

log = logging.getLogger("cpc")


def _log_dir(config: Config) -> Path:
    if not Path(config.log_dir).is_dir():
        raise InputError(f"log_dir {config.log_dir} does not exist")
    return Path(config.log_dir)


def runs(config: Config) -> list[Row]:
    settings = config.runs
    if bool(settings.plot) != bool(config.out):
        raise InputError("runs.plot and out go together, as in: runs.plot=abx.across out=abx.png")
    rows = compare_runs(_log_dir(config), settings.sort, as_list(settings.filter), settings.group)
    text = render(rows, settings.format, as_list(settings.columns))
    if settings.plot and config.out:
        from cpc_speech.tracking.comparison.plot import plot_runs

        plot_runs(rows, config.log_dir, settings.plot, config.out)
    print(text)
    return rows


def dashboard(config: Config) -> None:
    from tensorboard.program import TensorBoard, TensorBoardServerException

    board = TensorBoard()
    board.configure(logdir=str(_log_dir(config)), host="127.0.0.1", port=config.port, load_fast="false")
    try:
        url = board.launch()
    except TensorBoardServerException as error:
        raise InputError(f"{error.msg}. Set port") from None
    log.info("TensorBoard is at %s (Ctrl-C stops it)", url)
    if sys.stdout.isatty():
        webbrowser.open(url)
    while True:
        time.sleep(3600)


def sync(config: Config) -> dict[str, int]:
    from cpc_speech.tracking.mirrors.mongo import copy_runs

    if not (url := os.environ.get("CPC_MONGO_URL")):
        raise InputError("set the environment variable CPC_MONGO_URL, as in mongodb://127.0.0.1/sacred")
    return copy_runs(url, _log_dir(config))
