"""What the numbers in torch's out-of-memory message say."""

import re
from dataclasses import dataclass

_SIZE = r"(\d+(?:\.\d+)?) (bytes|[KMGT]iB)"
_GIB_IN = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1.0, "TiB": 2**10}
# Where the message does not say what the process holds beyond its tensors: the CUDA context and NCCL's buffers.
_CONTEXT_GIB = 1.0
# Shares of the GPU. Below them, winning that memory back would leave the job just as close to the edge.
_MUCH_HELD_BY_OTHERS, _MUCH_UNUSED = 0.15, 0.10


def _sizes(text: str, *patterns: str) -> list[float]:
    found = (match for pattern in patterns for match in re.finditer(pattern.replace("#", _SIZE), text))
    return [float(match[1]) * _GIB_IN[match[2]] for match in found]


@dataclass(frozen=True)
class GpuMemory:
    """In GiB."""

    wanted: float
    total: float
    free: float
    allocated: float
    unused: float  # Reserved by torch, and in no tensor.
    others: float

    @classmethod
    def read(cls, text: str) -> "GpuMemory | None":
        """From the first message in the text, as torch 1 or 2 words it. None where it has no numbers."""
        text = "".join(" ".join(text.split()).split("Tried to allocate")[1:2])
        wanted, total = _sizes(text, "^ #"), _sizes(text, "total capaci?ty of #", "# total capacity")
        free = _sizes(text, "# (?:is )?free")
        allocated = _sizes(text, "# (?:is allocated by PyTorch|already allocated)")
        if not (wanted and total and free and allocated):
            return None
        cached = [size - allocated[0] for size in _sizes(text, "# reserved in total")]
        unused = [*_sizes(text, "# is reserved by PyTorch but unallocated", "# cached"), *cached, 0.0][0]
        in_torch = allocated[0] + unused
        # In a container, torch does not know its own process id, and lists itself among the others.
        listed = [*_sizes(text, "this process has #"), *sorted(_sizes(text, r"Process \d+ has #"))]
        own = next((size for size in listed if 0.99 * in_torch <= size <= total[0]), in_torch + _CONTEXT_GIB)
        return cls(wanted[0], total[0], free[0], allocated[0], unused, max(total[0] - free[0] - own, 0.0))

    @property
    def kind(self) -> str:
        crowded = self.others >= _MUCH_HELD_BY_OTHERS * self.total
        fragmented = self.unused >= _MUCH_UNUSED * self.total and self.free + self.unused >= self.wanted
        if crowded and self.free + self.others >= self.wanted and not (fragmented and self.unused > self.others):
            return "cuda_oom_other_process"
        return "cuda_oom_fragmentation" if fragmented else "cuda_oom_too_big"

    def __str__(self) -> str:
        others = f", and {self.others:.2f} GiB was held outside this process" if self.others >= _CONTEXT_GIB else ""
        return (
            f"It asked for {self.wanted:.2f} GiB with {self.free:.2f} GiB of {self.total:.2f} GiB free. Tensors held "
            f"{self.allocated:.2f} GiB, {self.unused:.2f} GiB was reserved but unused{others}."
        )
