"""Setting a stage up, to begin or to resume it: its objective, optimiser, batches and validation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from cpc_speech.configs.keys import flatten, has_fact
from cpc_speech.configs.schema import Config
from cpc_speech.configs.training import Limits
from cpc_speech.data.batches.augment import Augmenter, read_noise
from cpc_speech.data.batches.loader import WindowReader
from cpc_speech.data.batches.plan import BatchPlan
from cpc_speech.data.corpus import load_corpus
from cpc_speech.data.system.parallel import cores
from cpc_speech.model.bundle import Model
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import upgrade_stepper
from cpc_speech.model.networks.base import Network
from cpc_speech.model.settings import Fact
from cpc_speech.model.storage import ModelFile, parse_model_file
from cpc_speech.training.loop.schedule import Budget, Mark
from cpc_speech.training.loop.state import TrainingState
from cpc_speech.training.planning import Plan
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.process.launch import own_place
from cpc_speech.training.process.ranks import Ranks
from cpc_speech.training.stages import Stage
from cpc_speech.training.step.memory import find_batch_sizes
from cpc_speech.training.step.replicas import replica_count
from cpc_speech.training.step.stepper import Stepper
from cpc_speech.validation.held_out import Validator
from cpc_speech.validation.speakers import SpeakerTest, speaker_pairs


@dataclass(frozen=True)
class RunningStage:
    stage: Stage
    number: int  # from 1
    portion: float  # its share of the budget that was left when it began
    earlier: Model  # the parts that earlier stages trained
    stepper: Stepper
    reader: WindowReader
    batch_plan: BatchPlan
    budget: Budget
    validator: Validator
    recipe: dict[str, Any]
    replicas: int  # that share each batch, on a CPU
    whitening_sample: list[Tensor]

    def fit_whitening(self) -> None:
        """Before the model is judged or saved."""
        if self.whitening_sample:
            self.stepper.result.model.fit_whitening(self.whitening_sample)

    def model_file(self, state: TrainingState) -> bytes:
        """The model as it stands."""
        self.stepper.clear_gradients()  # makes room, so that saving does not raise the peak
        objective = self.stepper.result
        model = self.stage.trained(self.earlier, objective)
        kept = self.stage.weights_to_keep(objective)
        return ModelFile(model, state.progress.step, state.seen.numpy(), self.recipe, kept).serialise()


@dataclass
class StageSetup:
    """Holds what all of a run's stages share."""

    config: Config
    plan: Plan
    classes: dict[str, type[Network]]
    reader: WindowReader
    augment: Augmenter
    hardware: Hardware
    ranks: Ranks
    seed: int

    def read(self, content: Tensor) -> ModelFile:
        """A model that the state holds, on this run's device."""
        file = parse_model_file(content.numpy().tobytes(), list(self.classes.values()))
        file.model.to(self.hardware.device)
        return file

    def begin(self, stage: Stage, state: TrainingState) -> RunningStage:
        progress = state.progress
        progress.stage = stage.name
        progress.began = Mark(progress.step, progress.batches, progress.seconds)
        progress.go_back_to = ""
        return self._build(stage, state, is_new=True)

    def resume(self, state: TrainingState) -> RunningStage:
        stage = next(each for each in self.plan.stages if each.name == state.progress.stage)
        running = self._build(stage, state, is_new=False)
        stepper = running.stepper
        stepper.load_state_dict(upgrade_stepper(state.stepper, stepper.objective, stage.part))
        state.stepper = {}
        return running

    def _build(self, stage: Stage, state: TrainingState, is_new: bool) -> RunningStage:
        hardware = self.hardware
        train = self.plan.split.train
        start = None if state.model is None else self.read(state.model)
        earlier = start.model if start else Model()
        reader = self.reader.annotated_by(stage.annotators(train))

        hardware.seed(self.seed, state.progress.began.step, 0)
        objective = stage.objective(earlier).to(hardware.device)
        if is_new:
            stage.prepare(objective.eval(), start, reader, state.progress.batches)
            state.batch_sizes = find_batch_sizes(stage, objective, reader, self.augment, hardware, self.ranks)
        stepper = Stepper(objective, self.augment, stage.optim, hardware, self.seed, self.ranks)

        together = stage.windows_together(min(state.batch_sizes.values()))
        batch_plan = BatchPlan(train, stage.shape, state.batch_sizes, together, self.seed)
        batches_per_step = self.ranks.size * stage.optim.accumulate
        state.progress.batches_per_epoch = state.progress.batches_per_epoch or batch_plan.batches_per_epoch
        index = self.plan.stages.index(stage)
        return RunningStage(
            stage,
            index + 1,
            stage.share / sum(later.share for later in self.plan.stages[index:]),
            earlier,
            stepper,
            reader,
            batch_plan,
            Budget(self.config.part(Limits), state.progress.batches_per_epoch, batches_per_step),
            self._validator(stage, earlier),
            {key: x for key, x in flatten(self.config.model_dump()).items() if has_fact(key, Fact.INHERITED)},
            replica_count(objective, max(state.batch_sizes.values()), hardware)
            if stage.splits_batches
            else 1,
            stage.whitening_sample(objective, self.reader),
        )

    def _validator(self, stage: Stage, earlier: Model) -> Validator:
        valid = self.plan.split.valid
        held_out = stage.held_out(WindowReader(valid).annotated_by(stage.annotators(valid)))
        self.plan.bad_files.add(held_out.problems)
        speakers = self.speaker_test if stage.tests_speakers else None
        checks_rank = stage.tests_speakers and stage.gives_main_scores
        phones = self.plan.phone_test if stage.gives_main_scores else None
        return Validator(held_out, speakers, earlier, self.hardware.autocast, checks_rank, phones)

    @cached_property
    def speaker_test(self) -> SpeakerTest | None:
        settings = self.config.validation
        pairs = speaker_pairs(self.plan.split.train, self.plan.split.valid, settings.speakers)
        if len(pairs) < 2:
            if settings.best.startswith("speaker."):
                raise InputError(
                    f"validation.best={settings.best} needs held-out audio of at least two speakers"
                )
            return None
        test = SpeakerTest(pairs, settings.windows)
        self.plan.bad_files.add(test.problems)
        return test


def worker_count(wanted: int | None, hardware: Hardware) -> int:
    """On a CPU, workers would only take cores from the step."""
    if wanted is not None:
        return wanted
    return 0 if hardware.device.type == "cpu" else max(1, min(8, cores() // own_place().local_size - 1))


def make_augmenter(config: Config, hardware: Hardware, seed: int, legacy_corpus: bool) -> Augmenter:
    if not config.augment.noise_corpus:
        return Augmenter(config.augment)
    noise = load_corpus(config.augment.noise_corpus, None, config.data.for_noise(), legacy_corpus)
    return Augmenter(config.augment, read_noise(noise, seed).to(hardware.device))
