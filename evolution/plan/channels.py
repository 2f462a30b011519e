"""The provenance of a tensor's channels, by which a child's weights match its parent's."""

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class ChannelSource:
    """``size`` channels created by the step ``key``. ``evolves`` is true if ``size`` is a gene."""

    key: str
    size: int
    evolves: bool = False

    def list_labels(self) -> list[Hashable]:
        """Return a unique label for each channel that is stable under mutation."""
        return [(self.key, index) for index in range(self.size)]

    def list_sources(self) -> list[ChannelSource]:
        """Return the source of each contiguous range of channels, in order."""
        return [self]


@dataclass(frozen=True)
class ConcatenatedChannels:
    """A concatenation. Each part in ``rest`` is paired with the placement of its branch."""

    first: Channels
    rest: tuple[tuple[str, Channels], ...]

    def list_labels(self) -> list[Hashable]:
        """Return a unique label for each channel that is stable under mutation."""
        tagged = [(key, label) for key, part in self.rest for label in part.list_labels()]
        return [*self.first.list_labels(), *tagged]

    def list_sources(self) -> list[ChannelSource]:
        """Return the source of each contiguous range of channels, in order."""
        later_sources = (source for _, part in self.rest for source in part.list_sources())
        return [*self.first.list_sources(), *later_sources]


@dataclass(frozen=True)
class FlattenedChannels:
    """The channels ``inner``, repeated for each of ``position_count`` flattened positions."""

    inner: Channels
    position_count: int

    def list_labels(self) -> list[Hashable]:
        """Return a unique label for each channel that is stable under mutation."""
        labels = self.inner.list_labels()
        return [(position, label) for position in range(self.position_count) for label in labels]

    def list_sources(self) -> list[ChannelSource]:
        """Return the source of each contiguous range of channels, in order."""
        return self.inner.list_sources() * self.position_count


Channels = ChannelSource | ConcatenatedChannels | FlattenedChannels


def are_always_aligned(first: Channels, second: Channels) -> bool:
    """Return whether two tensors have equal channel counts for every value of the width genes."""
    if isinstance(first, ChannelSource) and isinstance(second, ChannelSource):
        return first == second if first.evolves or second.evolves else first.size == second.size
    return first == second
