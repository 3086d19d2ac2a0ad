"""A job's plan: the hardware that it asks for, and how it will use it."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from launcher.planning.choices import Choices, choose, devices_per_node
from launcher.planning.hardware import Instance, instance_for
from launcher.recipe.schema import Config

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile


@dataclass(frozen=True)
class Plan:
    instance: Instance
    nodes: int
    devices: int  # Processes on each node.
    choices: Choices

    def to_json(self) -> dict[str, Any]:
        return {
            "instance_type": self.instance.name,
            "nodes": self.nodes,
            "devices": self.devices,
            **asdict(self.choices),
        }


def make_plan(config: Config, data: "DataProfile | None") -> Plan:
    instance = Instance("local", gpu_count=0) if config.cluster.type == "local" else instance_for(config)
    nodes, devices = config.recipes.node_range[0], devices_per_node(config, instance)
    return Plan(instance, nodes, devices, choose(config, instance, nodes, devices, data))


def plan_for_launch(config: Config, data: "DataProfile | None") -> Plan:
    """The plan of a job that is about to be submitted."""
    return make_plan(config, data)
