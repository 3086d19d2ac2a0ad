"""Plan a job without launching it."""

from launcher.data.reach import check_before_launch
from launcher.planning.plan import Plan, make_plan
from launcher.recipe.schema import Config


def plan(config: Config) -> Plan:
    return make_plan(config, check_before_launch(config))
