"""The planner's entry points. They return a job's hardware, its execution plan, and alternatives if it is tight."""

import logging
import shlex
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from launcher.data.fingerprints import loads_a_model
from launcher.data.lookups import remember_lookups
from launcher.data.model.config import require_readable_weights
from launcher.data.model.rope_scaling import rope_settings
from launcher.planning.alternatives import Advisor, Alternative
from launcher.planning.assessment import Assessment, assess
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.hardware import Instance
from launcher.planning.machines import this_machine
from launcher.planning.model.lookup import stored_config
from launcher.planning.report import alternative_json, assessment_json, warnings_of
from launcher.planning.vocabulary import vocabulary_problems
from launcher.recipe.schema import Config
from launcher.recipe.teacher import teacher_config
from launcher.support.errors import Refusal

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The result of planning a job. `launcher.api.plan` returns it, so its attributes are public."""

    assessment: Assessment
    data: "DataProfile | None"
    alternatives: tuple[Alternative, ...] = ()

    @property
    def instance(self) -> Instance:
        return self.assessment.machines.node

    @property
    def nodes(self) -> int:
        """All of the job's nodes, with any that run vLLM servers."""
        return self.assessment.machines.split.nodes

    @property
    def devices(self) -> int:
        """The processes per node, with one for each GPU of the job's vLLM servers."""
        return self.assessment.machines.split.devices

    @property
    def choices(self) -> ExecutionPlan:
        """The value chosen for each `auto` setting."""
        return self.assessment.plan

    @property
    def fits(self) -> bool | None:
        """Whether the job would run, or None if the planner cannot tell."""
        return self.assessment.fits

    @remember_lookups()
    def ranking(self) -> list[dict[str, Any]]:
        """List every instance type that can hold the job, the cheapest first."""
        return [alternative_json(row) for row in Advisor(self.assessment).ranking()]

    def to_json(self) -> dict[str, Any]:
        return assessment_json(self.assessment) | {"alternatives": list(map(alternative_json, self.alternatives))}


def _require_scalable_rope(config: Config) -> None:
    """Refuse a RoPE scaling that the job would refuse. The data check sees it only if the data is accessible."""
    for each in filter(None, (config, teacher_config(config))):
        if each.recipes.model.rope_scaling or each.recipes.model.adapter:
            stored = stored_config(each)
            text_config = stored.get("text_config") or stored
            if isinstance(text_config, dict):
                rope_settings(each, text_config)


def _plan_on(config: Config, data: "DataProfile | None", here: Instance | None) -> Plan:
    assessment = assess(config, data, here)
    if loads_a_model(config):
        _require_scalable_rope(config)
        if not assessment.job:  # The planner has no shape for such a model.
            quantization = stored_config(config).get("quantization_config")
            require_readable_weights(config.recipes.model.name_or_path, quantization)
        tied = assessment.job.shape.tied if assessment.job else bool(stored_config(config).get("tie_word_embeddings"))
        assessment = replace(assessment, vocabulary_problems=tuple(vocabulary_problems(config, tied=tied)))
    if assessment.is_comfortable or assessment.fits is None or assessment.tuning_problems:
        return Plan(assessment, data)
    return Plan(assessment, data, tuple(Advisor(assessment).alternatives()))


def make_plan(config: Config, data: "DataProfile | None") -> Plan:
    """Plan for the hardware that the config names. A local job that names none is planned for this machine."""
    named = config.instance_type or config.hardware.gpu_count is not None
    return _plan_on(config, data, None if named or config.cluster.type != "local" else this_machine(config))


def plan_for_launch(config: Config, data: "DataProfile | None") -> Plan:
    """Plan a job that is about to be submitted, and refuse it if it does not fit, unless `force` is set."""
    plan = _plan_on(config, data, this_machine(config) if config.cluster.type == "local" else None)
    problems = plan.assessment.problems
    label = "More headroom" if plan.fits else "This fits"
    advice = [f"{label} ({each.description}): {shlex.join(each.overrides)}" for each in plan.alternatives]
    if plan.assessment.tuning_problems and not config.force:
        raise Refusal(*plan.assessment.tuning_problems)
    if problems and not config.force:
        estimate = plan.assessment.estimate
        if estimate and not estimate.fits:
            advice.append("`hyperlaunch plan` shows where the memory goes; force=true launches anyway.")
        raise Refusal(*problems, *advice)
    for problem in problems:
        logger.warning("%s Launching anyway, because force=true.", problem)
    for warning in warnings_of(plan.assessment):
        logger.warning(warning)
    for line in advice:
        logger.info(line)
    return plan
