"""The command line: parse, check, and hand over. Nothing slow is imported before the check."""

import argparse
import importlib
import logging
import os
import signal
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from cpc_speech.commands import ALWAYS, COMMANDS
from cpc_speech.configs.resolve import (
    RECIPES,
    check,
    check_resumed,
    check_used,
    fields,
    flatten,
    nearest,
    read_words,
)
from cpc_speech.configs.schema import Config
from cpc_speech.data.locks import check_writable, exclusive
from cpc_speech.model.errors import InputError
from cpc_speech.tracking.console import open_console
from cpc_speech.tracking.records import RunRecord, find_parent, locate
from cpc_speech.training.launch import own_place
from cpc_speech.training.signals import Stopped, stop_at_once

log = logging.getLogger("cpc")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written `with key=value`; see --help")

    def format_help(self) -> str:
        commands = [f"  {name:14}{command.help}" for name, command in COMMANDS.items()]
        plain: list[str] = []
        sections = []
        for key, field in fields().items():
            if field.default_factory:
                sections.append(f"\n  {key}: {field.description}")
            else:
                line = f"  {f'{key}={field.default}':34}  {field.description}"
                (sections if "." in key else plain).append(line)
        lines = [
            "commands:",
            *commands,
            "",
            f"recipes: {', '.join(RECIPES)}",
            "",
            "settings:",
            *plain,
            *sections,
        ]
        return "\n".join([super().format_help(), *lines, ""])


def _parse(argv: list[str]) -> tuple[str, list[str], argparse.Namespace]:
    parser = Parser(
        usage="%(prog)s [COMMAND] [with [RECIPE] [FILE.yaml] key=value ...]",
        description="Learn speech representations by Contrastive Predictive Coding.",
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-n", "--name", default="cpc-speech", help="the experiment's name in Sacred")
    parser.add_argument("-c", "--comment", help="a note stored with the run")
    options = parser.parse_intermixed_args(argv)
    words = options.words
    command = words.pop(0) if words and words[0] != "with" else "train"
    if "=" in command or command in RECIPES or (words and words[0] != "with"):
        raise InputError("settings and recipes follow the word `with`, as in: train with paper max_steps=100")
    if command not in COMMANDS:
        raise InputError(f"there is no command {command}. Did you mean {nearest(command, list(COMMANDS))}?")
    return command, words[1:], options


def _configure(
    command: str, words: list[str], is_first_rank: bool, locks: ExitStack
) -> tuple[Config, RunRecord | None]:
    given = read_words(words)
    config = check(given)
    if command == "train" and config.checkpoint:
        raise InputError(
            "train takes no checkpoint: resume= continues a run, and init_from= starts from its weights"
        )
    check_used(command, ALWAYS + COMMANDS[command].settings, words, config)
    if COMMANDS[command].tracked:
        check_writable(Path(config.log_dir), "log_dir")
        if config.out:
            check_writable(Path(config.out), "out")
    if command not in ("train", "print_config") or not is_first_rank:
        return config, None
    if config.job and command == "train":
        lock = Path(config.log_dir, f".job-{zlib.crc32(config.job.encode()):x}")
        locks.enter_context(exclusive(lock, f"job {config.job} is still running"))
    if not (parent := find_parent(config.resume, config.job, config.log_dir)):
        return config, None
    if config.resume and parent.folder != locate(config.resume, config.log_dir):
        given["start_epoch"] = None  # a requeued job has gone back to that epoch already
    return check_resumed(given, flatten(parent.config) | {"log_dir": str(parent.folder.parent)}), parent


def _dispatch(argv: list[str], rank: int, locks: ExitStack) -> None:
    command, words, options = _parse(argv)
    config, parent = _configure(command, words, rank == 0, locks)
    if command == "print_config":
        return importlib.import_module("cpc_speech.experiment").print_config(config)
    if not COMMANDS[command].tracked:
        return importlib.import_module(f"cpc_speech.commands.{command}").run(config)

    if config.comet:
        importlib.import_module("cpc_speech.tracking.comet").require_comet()
    job = importlib.import_module(f"cpc_speech.commands.{command}").prepare(config, parent)
    if rank == 0:
        importlib.import_module("cpc_speech.experiment").run_tracked(
            command, job, options.name, options.comment
        )
    elif command == "train":
        job.work(None)


def run_command_line(argv: list[str]) -> int:
    """Return the exit status."""
    rank = own_place().rank
    open_console(quiet=rank > 0)
    stop_at_once()
    try:
        with ExitStack() as locks:
            _dispatch(argv, rank, locks)
    except BrokenPipeError:  # as in `runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except (InputError, OSError) as error:
        message = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        )
        log.error("%s%s", f"rank {rank}: " if rank else "", message)
        return 1
    except KeyboardInterrupt as stop:
        log.info("Interrupted.")
        return 128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT)
    return 0
