"""python main.py [COMMAND] with [RECIPE] key=value ...   (--help says more)"""

import sys

from cpc_speech.commands.cli import run_command_line


def main() -> None:
    sys.exit(run_command_line(sys.argv[1:]))


if __name__ == "__main__":
    main()
