"""glibc's settings for a process that trains on a CPU. It reads them only as the process starts."""

# By default each large tensor is mapped anew and faults in 4 KiB at a time. These keep freed memory, in huge pages.
_TUNABLES = {"hugetlb": 1, "mmap_threshold": 2**30, "trim_threshold": 2**33}
ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items())}
