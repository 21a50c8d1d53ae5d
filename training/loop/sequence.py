"""When a run goes from one stage to another."""

from dataclasses import replace

from cpc_speech.configs.training import Limits
from cpc_speech.training.loop.schedule import Budget, Progress
from cpc_speech.training.stages import Stage


def next_stage(stages: list[Stage], progress: Progress, budget: Budget, portion: float) -> Stage | None:
    """The stage that is due, if the present one is over and the run is not."""
    names = [stage.name for stage in stages]
    if progress.go_back_to:
        return stages[names.index(progress.go_back_to)]
    present, *later = stages[names.index(progress.stage) :]
    steps_left = budget.steps_left(progress)
    if not (later and steps_left and progress.steps_in_stage):
        return None
    # In a very short run, each part gets a step before any part gets another round.
    of_other_parts = [stage for stage in later if stage.part != present.part]
    if steps_left <= len({stage.part for stage in of_other_parts}):
        return of_other_parts[0]
    return None if budget.steps_left(progress, portion) else later[0]


def stage_to_repeat(stages: list[Stage], progress: Progress, budget: Budget, earlier_limits: Limits) -> str:
    """After a limit was raised: the earliest stage that what is left can pay for again, with all after it.

    Otherwise the stages that are over would stay as short as the earlier limit made them.
    """
    spent = budget.share_spent(progress)
    earlier_budget = spent / replace(budget, limits=earlier_limits).share_spent(progress)  # of the new one
    if earlier_budget >= 1:
        return ""
    whole = sum(stage.share for stage in stages)
    for index, stage in enumerate(stages):
        if stage.name == progress.stage:
            break
        cost = earlier_budget * sum(later.share for later in stages[index:]) / whole
        if cost <= 1 - spent:
            return stage.name
    return ""
