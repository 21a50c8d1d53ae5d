"""python main.py [COMMAND] with [RECIPE] key=value ...   (--help says more)"""

import logging
import signal
import sys

from cpc_speech.commands.cli import check_quickly, help_text
from cpc_speech.tracking.console import errors_as_one_line, open_console
from cpc_speech.training.process.launch import collect_garbage_rarely, keep_freed_memory, own_place
from cpc_speech.training.process.signals import Stopped, stopping_at_once


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    rank = own_place().rank
    with open_console(quiet=rank > 0), stopping_at_once(), errors_as_one_line(rank):
        try:
            if {"-h", "--help"} & set(words):
                return print(help_text())
            words = check_quickly(words)
            keep_freed_memory()
            collect_garbage_rarely()
            from cpc_speech.experiment import ex  # only now, since Sacred is slow to import

            ex.run_commandline([sys.argv[0], *words])
        except KeyboardInterrupt as stop:
            logging.getLogger("cpc").info("Interrupted.")
            sys.exit(128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT))


if __name__ == "__main__":
    main()
