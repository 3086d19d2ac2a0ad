"""What every technique's section can be asked."""

from launcher.recipe.schema.base import Section

NamedFiles = dict[str, tuple[str, str]]


class TechniqueSection(Section):
    def named_files(self) -> NamedFiles:
        """The user's files that the job reads, by key: the path, and what follows it in the value, as `:function`."""
        return {}

    def packages(self) -> list[str]:
        """What the job needs beyond the `train` extra."""
        return []
