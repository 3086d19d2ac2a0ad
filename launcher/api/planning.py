"""Plan a job without launching it."""

from launcher.data.reach import check_before_launch
from launcher.planning.plan import Plan, make_plan
from launcher.recipe.schema import Config


def plan(config: Config) -> Plan:
    """Whether the job fits, and its time and cost. With no data yet, every example is taken to be `max_length`."""
    has_data = config.recipes.data.train or config.recipes.technique.name == "evaluate"
    return make_plan(config, check_before_launch(config) if has_data else None)
