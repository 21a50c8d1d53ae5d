"""`ex`, the Sacred experiment. Its config is the schema's, checked before a run exists."""

import logging
import re
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cpc_speech.commands import COMMANDS, SACRED_COMMANDS, Command, Job
from cpc_speech.configs.keys import Flat, fields, flatten, is_setting, nest, neutral, sections_of
from cpc_speech.configs.parsing import read_assignment
from cpc_speech.configs.resolve import check, merge
from cpc_speech.configs.schema import Config
from cpc_speech.configs.sources import RECIPES, Source, assignments, read_source, recipe
from cpc_speech.configs.usage import TRAINING_COMMANDS
from cpc_speech.data.system.locks import check_writable, exclusive
from cpc_speech.model.migrations import rename_settings
from cpc_speech.tracking.console import colours_only_on_a_terminal, errors_as_one_line, open_console
from cpc_speech.tracking.flags import check_flags, check_run_id
from cpc_speech.tracking.records import EXPERIMENT
from cpc_speech.tracking.sacred_compat import SETTINGS, Experiment, Run, chain_evaluate_config_scopes
from cpc_speech.tracking.session import record
from cpc_speech.training.configuration import Resolved, resolve
from cpc_speech.training.process.launch import own_place

SETTINGS.DISCOVER_SOURCES = SETTINGS.DISCOVER_DEPENDENCIES = "none"
# Sacred's GPU record crashes where nvidia-smi reports N/A. info.json names the GPU.
SETTINGS.HOST_INFO.INCLUDE_GPU_INFO = False


class CheckedExperiment(Experiment):
    """Adds strict types, resuming and refusal before a run exists. A user's own keys pass through."""

    default_command: Any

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
            options["--unobserved"] = options.get("--unobserved") or rank > 0
            sources = self._sources(name, config_updates or {}, named_configs, options)
            config, parent = self._resolve(name, sources, options, stack)

            run = self._sacred_run(name, sources, config, info, meta_info, options)
            if not command:
                if name in SACRED_COMMANDS:
                    stack.enter_context(colours_only_on_a_terminal())
                run()
            elif rank == 0 or command.on_every_rank:
                config = _after_hooks(name, run, config)
                if command.tracked:
                    job = command(config, parent)
                    own = {key: value for key, value in run.config.items() if key not in Config.model_fields}
                    run.config = job.config.model_dump(include=sections_of(name)) | own
                    origin = (parent.folder, job.parent_step) if parent else None
                    run(job, record(run, job.config, origin, mongo, console, stack))
                else:
                    run(config)
            return run

    def _built_in(self, name: str) -> Command | None:
        """None for Sacred's commands and the user's, even one that has taken the name of ours."""
        return COMMANDS[name] if name in COMMANDS and self.commands[name] is _functions[name] else None

    def _sources(
        self, name: str, updates: dict[str, Any], named: Sequence[str], options: dict[str, Any]
    ) -> list[Source]:
        """Recipes, named configs and files in order, then the updates."""
        sources: list[Source] = []
        for word in map(str, named):
            if word not in self.named_configs:
                sources.append(read_source(word))
                continue
            preset = nest(_all_given(sources))
            settings = rename_settings(flatten(self.named_configs[word](preset=preset)))
            sources.append(Source(word, settings, chosen={}))

        assigned = flatten(updates)
        own_keys = self._own_keys()
        own = {key: value for key, value in assigned.items() if key.partition(".")[0] in own_keys}
        if "UPDATE" in options:  # as typed, since Sacred reads `2024_01` as a number
            words = [read_assignment(word) for word in options["UPDATE"] if "=" in word]
            assigned = {key: text for word in words for key, text in word.items()}
        if folder := options.get("--file_storage"):
            assigned["log_dir"] = folder
            if self._built_in(name):  # which writes its own run folder there
                del options["--file_storage"]
        ours = assignments({key: x for key, x in assigned.items() if key.partition(".")[0] not in own_keys})
        return [*sources, ours._replace(settings=ours.settings | own)]

    def _own_keys(self) -> set[str]:
        """The top-level keys that a user's program has added to the experiment."""
        keys = {key for function in self.captured_functions for key in function.signature.arguments}
        keys |= set(chain_evaluate_config_scopes(self.configurations)[0])
        keys |= {ingredient.path for ingredient in self.ingredients}
        return keys - {*Config.model_fields, "config", "work", "open_trackers"}

    def _base(self, given: Flat) -> Flat:
        """The experiment's own config, which may be computed from what is given."""
        return flatten(chain_evaluate_config_scopes(self.configurations, nest(given))[0])

    def _resolve(
        self, name: str, sources: list[Source], options: dict[str, Any], stack: ExitStack
    ) -> Resolved:
        given = merge(sources)
        computed = rename_settings(self._base(_all_given(sources)))
        base = recipe("default") | {
            key: x for key, x in computed.items() if key in neutral() and key not in given
        }
        config = check(given, base)
        command = self._built_in(name)
        if command and command.tracked and not options["--unobserved"]:
            _claim(config, stack)
            if options.get("--id"):
                check_run_id(options["--id"], Path(config.log_dir))
        if (
            own_place().rank and name in TRAINING_COMMANDS
        ):  # rank 0 reads the earlier runs, and tells the others
            return Resolved(config)
        if command:
            return resolve(name, sources, base)
        return resolve(None, sources, base) if name == "print_config" else Resolved(config)

    def _sacred_run(
        self,
        name: str,
        sources: list[Source],
        config: Config,
        info: dict[str, Any] | None,
        meta_info: dict[str, Any] | None,
        options: dict[str, Any],
    ) -> Run:
        """One whose config is the checked one, with the user's own keys beside it."""
        given = _all_given(sources)
        base = self._base(given)
        typed = flatten(config.model_dump())
        updates = given | {
            key: x for key, x in typed.items() if key in given or key not in base or x != base[key]
        }
        named = [source.name for source in sources if source.name in self.named_configs]
        # The schema has checked the updates, so Sacred's looser check is not needed.
        run = self._create_run(name, nest(updates), named, info, meta_info, options | {"--force": True})
        run.run_logger = _only_warnings
        run.meta_info["options"] = {flag: _without_password(word) for flag, word in options.items() if word}
        run.config_modifications.docs |= {key: field.description for key, field in fields().items()}
        return run


def _all_given(sources: list[Source]) -> Flat:
    """The user's own keys too."""
    return {key: value for source in sources for key, value in source.settings.items()}


def _after_hooks(name: str, run: Run, config: Config) -> Config:
    """Sacred's config hooks may have changed it. Sacred has also drawn a seed, which only training needs."""
    hooked = {key: value for key, value in flatten(run.config).items() if is_setting(key)}
    seed = run.config["seed"] if name in TRAINING_COMMANDS else config.seed or 0
    return check({"seed": seed}, hooked).model_copy(update={"fp16": config.fp16})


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
    function.__name__ = name
    function.__doc__ = command.help
    _functions[name] = ex.command(function, unobserved=not command.tracked)


# How a run began and ended is said once, by the command.
_only_warnings = logging.getLogger("cpc.sacred")
_only_warnings.setLevel(logging.WARNING)
_only_warnings.addFilter(lambda line: not line.getMessage().startswith(("Aborted after", "Failed after")))

_functions: dict[str, Any] = {}  # what Sacred calls for each of COMMANDS
ex = CheckedExperiment(EXPERIMENT, save_git_info=False)
ex.logger = logging.getLogger("cpc")  # type: ignore[assignment]
ex.default_command = "train"
ex.add_config(nest(flatten(Config().model_dump()) | recipe("default") | {"log_dir": "logs", "custom": {}}))
for _name, _path in RECIPES.items():
    ex.add_named_config(_name, nest(recipe(_name)))
    ex.named_configs[_name].__doc__ = _path.read_text("utf-8").splitlines()[0].lstrip("# ")
for _name, _command in COMMANDS.items():
    _add_command(_name, _command)
for _package in ("sacred", "torch", "torchaudio", "numpy", "soundfile", "soxr", "av"):
    ex.add_package_dependency(_package, version(_package))
