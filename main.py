"""python main.py [COMMAND] with [RECIPE] key=value ...   (--help says more)"""

import sys
from pathlib import Path


def main() -> None:
    # Installed, this folder is the package `cpc_speech`, and its parts import each other by short name.
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from commands.cli import run_command_line

    sys.exit(run_command_line(sys.argv[1:]))


if __name__ == "__main__":
    main()
