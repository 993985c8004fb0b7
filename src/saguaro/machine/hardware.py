"""What this process may use of the machine. Each Linux source has a fallback for other systems."""

import math
import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]  # its hardware threads
    efficient: bool = False  # one of the slow cores of a hybrid processor


@dataclass(frozen=True)
class Hardware:
    cores: tuple[Core, ...]
    quota: float = math.inf  # how many cores' worth of time a container allows
    can_pin: bool = True

    @staticmethod
    def detect(root: Path = Path("/")) -> "Hardware":
        if not hasattr(os, "sched_getaffinity"):
            count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
            fast = _fast_cores_of_mac() or count
            return Hardware(tuple(Core((cpu,), efficient=cpu >= fast) for cpu in range(count)), can_pin=False)
        return Hardware(_cores(root, os.sched_getaffinity(0)), _quota(root))

    @property
    def usable(self) -> int:
        """The threads worth running: a core's second thread shares the multipliers of its first."""
        return max(1, int(min(len(self.cores), self.quota)))


def _fast_cores_of_mac() -> int | None:
    """macOS calls its performance cores level 0. None on other systems."""
    try:
        reply = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True, timeout=5)
        return int(reply.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cpu_list(text: str) -> set[int]:
    """Reads the kernel's form, such as 0-3,8."""
    bounds = [[int(end) for end in part.split("-")] for part in text.split(",") if part]
    return {cpu for ends in bounds for cpu in range(ends[0], ends[-1] + 1)}


def _cores(root: Path, allowed: set[int]) -> tuple[Core, ...]:
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in allowed}
    # Intel lists its small cores; Arm rates every core.
    atoms = _cpu_list(_read(root / "sys/devices/cpu_atom/cpus"))
    capacity = {cpu: int(_read(folder / "cpu_capacity") or 1) for cpu, folder in folders.items()}
    cores = {
        Core(
            tuple(sorted(_cpu_list(_read(folder / "topology/thread_siblings_list")) & allowed | {cpu})),
            cpu in atoms or capacity[cpu] < 0.7 * max(capacity.values()),
        )
        for cpu, folder in folders.items()
    }
    return tuple(sorted(cores, key=lambda core: (core.efficient, core.cpus)))


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's control groups, of version 2 and of version 1, and those above them. A limit on any holds."""
    # Version 2 has no controller's name. A container may see no path of its own, and is then the top.
    paths = {"": "", controller: ""}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= {name: path.lstrip("/") for name in controllers.split(",") if name in paths}
    top = root / "sys/fs/cgroup"
    return [top / name / part for name, own in paths.items() for part in (Path(own), *Path(own).parents)]


def _quota(root: Path) -> float:
    limits = [
        _read(group / "cpu.max").split() or [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        for group in _cgroups(root, "cpu")
    ]
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit[0].isdigit()), default=math.inf)


def _free_bytes(group: Path) -> float:
    """What a group's limit leaves, whoever uses the rest. Cached files give way, so they count as free."""
    # Past memory.high a group is slowed down and swapped out, and past the others it is killed.
    given = [_read(group / f"memory.{name}") for name in ("high", "max", "limit_in_bytes")]
    if not (limits := [int(limit) for limit in given if limit.isdigit()]):
        return math.inf
    used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
    counts = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
    return min(limits) - (int(used) - cached if used else psutil.Process().memory_info().rss)


def available_memory_bytes(root: Path = Path("/")) -> int:
    return int(max(0, min(psutil.virtual_memory().available, *map(_free_bytes, _cgroups(root, "memory")))))


def cpu_name(root: Path = Path("/")) -> str:
    fields = dict(line.partition(":")[::2] for line in _read(root / "proc/cpuinfo").replace("\t", "").splitlines())
    name = fields.get("model name", "").strip() or platform.processor() or platform.machine()
    if "cpu family" in fields and "model" in fields:
        name += f" (family {fields['cpu family'].strip()}, model {fields['model'].strip()})"
    return name


def gpu_count() -> int:
    """Importing torch takes seconds, so it is asked only where there is a driver: NVIDIA's, AMD's or WSL's."""
    if not any(os.path.exists(f"/dev/{name}") for name in ("nvidiactl", "kfd", "dxg")):
        return 0
    import torch

    return torch.cuda.device_count()
