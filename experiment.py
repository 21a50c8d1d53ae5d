"""`ex`, the Sacred experiment. Its config is the schema's, checked before a run exists."""

import logging
import re
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cpc_speech.commands import COMMANDS, SACRED_COMMANDS, Command, Job, check_used
from cpc_speech.configs.resolve import (
    RECIPES,
    Flat,
    as_meant,
    check,
    fields,
    flatten,
    nest,
    read_assignment,
    read_file,
    recipe,
)
from cpc_speech.configs.schema import Config
from cpc_speech.data.locks import check_writable, exclusive
from cpc_speech.tracking.console import colours_only_on_a_terminal, errors_as_one_line, open_console
from cpc_speech.tracking.flags import check_flags, check_run_id
from cpc_speech.tracking.sacred_compat import SETTINGS, Experiment, Run, chain_evaluate_config_scopes
from cpc_speech.tracking.session import record
from cpc_speech.training.launch import own_place
from cpc_speech.training.resume import continued

SETTINGS.DISCOVER_SOURCES = SETTINGS.DISCOVER_DEPENDENCIES = "none"
SETTINGS.HOST_INFO.INCLUDE_GPU_INFO = (
    False  # it crashes where nvidia-smi reports N/A; info.json names the GPU
)


class CheckedExperiment(Experiment):
    """Adds strict types, resuming and refusal before a run exists. A user's own keys pass through."""

    def run(
        self,
        command_name: str | None = None,
        config_updates: dict[str, Any] | None = None,
        named_configs: Sequence[str] = (),
        info: dict[str, Any] | None = None,
        meta_info: dict[str, Any] | None = None,
        options: dict[str, Any] | None = None,
    ) -> Run:
        name = command_name or self.default_command
        options = dict(options or {})
        rank = own_place().rank
        command = self._built_in(name)
        # A user's own command has no run folder to mirror, so -m gives it Sacred's own observer.
        mongo = options.pop("--mongo_db", None) if command else None
        with ExitStack() as stack:
            console = stack.enter_context(open_console(quiet=rank > 0))
            if "UPDATE" in options and not options["--debug"] and not options["--pdb"]:
                stack.enter_context(errors_as_one_line(rank))
            options = check_flags(options)
            given = self._given(name, config_updates or {}, named_configs, options)
            base = flatten(chain_evaluate_config_scopes(self.configurations, nest(given))[0])
            config, parent = check(_known(given), _known(base)), None
            options["--unobserved"] = options.get("--unobserved") or rank > 0
            if command and command.tracked and not options["--unobserved"]:
                _claim(config, stack)
                if options.get("--id"):
                    check_run_id(options["--id"], Path(config.log_dir))
            if not rank and (name == "print_config" or (command and command.resumes)):
                config, parent = continued(_known(given), _known(base))

            typed = flatten(config.model_dump())
            updates = given | {
                key: value for key, value in typed.items() if key in given or value != base[key]
            }
            recipes = [each for each in named_configs if each in self.named_configs]
            # The schema has checked the updates, so Sacred's looser check is not needed.
            run = self._create_run(name, nest(updates), recipes, info, meta_info, options | {"--force": True})
            run.run_logger = _only_warnings
            run.meta_info["options"] = {
                flag: _without_password(word) for flag, word in options.items() if word
            }
            run.config_modifications.docs |= {key: field.description for key, field in fields().items()}
            if not command:
                if name in SACRED_COMMANDS:
                    stack.enter_context(colours_only_on_a_terminal())
                run()
                return run
            hooked = {key: value for key, value in flatten(run.config).items() if key in typed}
            # Sacred draws a seed, which only training needs.
            seed = run.config["seed"] if command.resumes else config.seed or 0
            config = check({"seed": seed}, hooked).model_copy(update={"fp16": config.fp16})
            if not command.tracked:
                run(config)
                return run
            job = command(config, parent)
            own = {key: value for key, value in run.config.items() if key not in Config.model_fields}
            run.config = job.config.model_dump(include=command.sections) | own
            run(
                job,
                record(
                    run,
                    job.config,
                    (parent.folder, job.parent_step) if parent else None,
                    mongo,
                    console,
                    stack,
                ),
            )
            return run

    def _built_in(self, name: str) -> Command | None:
        """None for Sacred's commands and the user's, even one that has taken the name of ours."""
        return COMMANDS[name] if name in COMMANDS and self.commands[name] is _functions[name] else None

    def _given(
        self, name: str, updates: dict[str, Any], named: Sequence[str], options: dict[str, Any]
    ) -> Flat:
        """Recipes and files in order, then the updates."""
        assigned = flatten(updates)
        if "UPDATE" in options:  # as typed, since Sacred reads `2024_01` as a number
            words = [read_assignment(word) for word in options["UPDATE"] if "=" in word]
            assigned = {k: v if k in fields() else assigned.get(k, v) for w in words for k, v in w.items()}
        if folder := options.get("--file_storage"):
            assigned["log_dir"] = folder
            if self._built_in(name):  # which writes its own run folder there
                del options["--file_storage"]
        own = {key for f in self.captured_functions for key in f.signature.arguments}
        own |= {*chain_evaluate_config_scopes(self.configurations)[0], *(i.path for i in self.ingredients)}
        own -= {*Config.model_fields, "config", "work", "open_trackers"}
        assigned |= as_meant({key: value for key, value in assigned.items() if key.split(".")[0] not in own})

        given: Flat = {}
        for source in [*map(str, named), None]:
            if source in self.named_configs:
                settings = flatten(self.named_configs[source](preset=nest(given)))
            else:
                settings = read_file(source) if source else assigned
            if self._built_in(name):
                check_used(name, source, settings)
            given |= settings
        return given


def _known(settings: Flat) -> Flat:
    return {key: value for key, value in settings.items() if key in fields()}


def _without_password(word: Any) -> Any:
    return re.sub(r"//.*@", "//", word) if isinstance(word, str) else word


def _claim(config: Config, stack: ExitStack) -> None:
    check_writable(Path(config.log_dir), "log_dir")
    if config.out:
        check_writable(Path(config.out), "out")
    if config.job:
        lock = Path(config.log_dir, f".job-{zlib.crc32(config.job.encode()):x}")
        stack.enter_context(exclusive(lock, f"job {config.job} is still running"))


def _add_command(name: str, command: Command) -> None:
    def tracked(work: Job, open_trackers: Any) -> float | None:
        with open_trackers() as (folder, tracker):
            return work.work(folder, tracker)

    function: Any = tracked if command.tracked else lambda config: command(config)
    function.__name__, function.__doc__ = name, command.help
    _functions[name] = ex.command(function, unobserved=not command.tracked)


# How a run began and ended is said once, by the command.
_only_warnings = logging.getLogger("cpc.sacred")
_only_warnings.setLevel(logging.WARNING)
_only_warnings.addFilter(lambda line: not line.getMessage().startswith(("Aborted after", "Failed after")))

_functions: dict[str, Any] = {}  # what Sacred calls for each of COMMANDS
ex = CheckedExperiment("cpc-speech", save_git_info=False)
ex.logger, ex.default_command = logging.getLogger("cpc"), "train"  # type: ignore[assignment]
ex.add_config(nest(flatten(Config().model_dump()) | recipe("default") | {"log_dir": "logs"}))
for _name, _path in RECIPES.items():
    ex.add_named_config(_name, nest(recipe(_name)))
    ex.named_configs[_name].__doc__ = _path.read_text("utf-8").splitlines()[0].lstrip("# ")
for _name, _command in COMMANDS.items():
    _add_command(_name, _command)
for _package in ("sacred", "torch", "torchaudio", "numpy", "soundfile", "soxr", "av"):
    ex.add_package_dependency(_package, version(_package))
