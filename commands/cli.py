"""What the command line can answer before Sacred is imported: help, and most refusals."""

from itertools import takewhile

from cpc_speech.commands import COMMANDS, SACRED_COMMANDS
from cpc_speech.configs.keys import fields, has_fact, nearest
from cpc_speech.configs.resolve import check, merge
from cpc_speech.configs.sources import RECIPES, read_words, recipe
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import Fact

USAGE = """usage: main.py [COMMAND] [with [RECIPE] [FILE.yaml] key=value ...] [FLAGS]

Learn speech representations by Contrastive Predictive Coding.

flags (Sacred's; `help` lists them all):
  -n NAME, -c COMMENT  the experiment's name, and a note stored with the run
  -F FOLDER            the same as log_dir=FOLDER
  -m URL               mirror the run to MongoDB
  -u                   record nothing
  -p                   print the config first

models in the package:
  pretrained           trained with no labels
  distilled            the better features; its teacher saw English transcripts
"""


def help_text() -> str:
    commands = {name: command.help for name, command in COMMANDS.items()} | SACRED_COMMANDS
    plain: list[str] = []
    sections = []
    for key, field in fields().items():
        if field.default_factory:
            sections.append(f"\n  {key}: {field.description}")
        elif not has_fact(key, Fact.HIDDEN):
            value = recipe("default").get(key, field.default)
            assignment = f"{key}={value}".replace("'", "").replace(", ", ",")
            lines = sections if "." in key else plain
            lines.append(f"  {assignment:34}  {field.description}")
    listed = [f"  {name:21}{text}" for name, text in commands.items()]
    return "\n".join(
        [USAGE, "commands:", *listed, f"\nrecipes: {', '.join(RECIPES)}\n\nsettings:", *plain, *sections]
    )


def check_quickly(argv: list[str]) -> list[str]:
    """Return the words as Sacred's parser takes them."""
    words = list(takewhile(lambda word: not word.startswith("-"), argv))
    flags = argv[len(words) :]
    command = words.pop(0) if words and words[0] != "with" else "train"
    if command == "help":
        return argv
    if "=" in command or command in RECIPES or (words and words[0] != "with"):
        raise InputError("settings and recipes follow the word `with`, as in: train with paper max_steps=100")
    known = [*COMMANDS, *SACRED_COMMANDS]
    if command not in known:
        raise InputError(f"there is no command {command}. Did you mean {nearest(command, known)}?")
    for flag in flags:
        if flag.startswith("--") and flag[2:].partition("=")[0].replace("-", "_") in fields():
            raise InputError(f"{flag} is not a flag. Settings are written `with key=value`; see --help")
    more_settings_may_follow = any("=" in flag for flag in flags)
    if command in COMMANDS:
        given = merge(read_words(words[1:]))
        if not more_settings_may_follow:
            check(given)
    return [command, *flags] if words == ["with"] and not more_settings_may_follow else argv
