"""What the processor and the kernel say of SGX: how much enclave memory (EPC) there is, or why it is off."""

import re
from collections.abc import Iterator

from hardpoint.api.model import Finding
from hardpoint.linux.cpuid import Leaves, Registers, read_leaves
from hardpoint.linux.host import Host

ENCLAVE_FILE = "/dev/sgx_enclave"
PROVISION_FILE = "/dev/sgx_provision"

_OUT_OF_TREE_FILES = ("/dev/isgx", "/dev/sgx/enclave", "/dev/sgx")
_FIRST_KERNEL_WITH_DRIVER = (5, 11)
_IF_UNWANTED = "If this node is not meant for SGX, set sgx.enabled: false."

# Each of these is a leaf and subleaf of CPUID. The kernel uses eight sections at most.
_FEATURES = 0x7, 0
_SECTIONS = [(0x12, subleaf) for subleaf in range(2, 10)]
_EBX_HAS_SGX = 1 << 2
_ECX_HAS_LAUNCH_CONTROL = 1 << 30
_IS_EPC_SECTION = 1


def files_problem(host: Host) -> str:
    """Why the node lacks one of the two device files; empty if it has both."""
    return host.device_problem(ENCLAVE_FILE) or host.device_problem(PROVISION_FILE)


def has_either_file(host: Host) -> bool:
    return host.exists(ENCLAVE_FILE) or host.exists(PROVISION_FILE)


def epc_size(host: Host) -> tuple[int, str]:
    """The bytes over all NUMA nodes, or why that is unknown."""
    files = host.glob("/sys/devices/system/node/node*/x86/sgx_total_bytes")  # Linux 5.17 added these.
    size = sum(host.read_int(path) or 0 for path in files)
    if size:
        return size, ""
    try:
        size = _size_of_sections(_read_sgx_leaves(host))
        why = "CPUID lists no EPC section"
    except OSError as error:
        why = f"CPUID is not read, since {error}"
    if size:
        return size, ""
    return 0, f"the EPC size is unknown, as the kernel shows no sgx_total_bytes and {why}: set sgx.epcBytes"


def _read_sgx_leaves(host: Host) -> Leaves:
    """Raises OSError."""
    return read_leaves(host, [_FEATURES, *_SECTIONS])


def _size_of_sections(leaves: Leaves) -> int:
    total = 0
    for leaf in _SECTIONS:
        section = leaves.get(leaf, Registers())
        if section.eax & 0xF != _IS_EPC_SECTION:
            break
        # The low bits of ECX say how the section is protected, which differs between processors.
        high, low = section.edx & 0xFFFFF, section.ecx & 0xFFFFF000
        total += high << 32 | low
    return total


def explain_absence(host: Host, problem: str) -> Iterator[Finding]:
    """This is silent on a node with no sign of SGX."""
    old_files = [path for path in _OUT_OF_TREE_FILES if host.is_device(path)]
    if has_either_file(host):
        remedy = (
            "Remove whatever stands in the device's place, and reboot: the kernel makes both files at boot."
        )
        yield Finding("failure", "SGX", problem, remedy)
    elif old_files:
        cause = f"{old_files[0]} is from an out-of-tree driver, and {problem}"
        yield Finding("warning", "SGX", cause, "Remove that driver, and boot Linux 5.11 or later.")
        yield from _explain_absent_driver(host, problem)  # A newer kernel may not be enough.
    elif host.exists("/sys/class/misc/sgx_enclave"):
        remedy = "Check that the agent sees the host's /dev. If the file was deleted there, reboot."
        yield Finding("failure", "SGX", f"the driver is running, but {problem}", remedy)
    else:
        yield from _explain_absent_driver(host, problem)


def _explain_absent_driver(host: Host, problem: str) -> Iterator[Finding]:
    """A CPU that merely could run SGX is no failure, so this only warns."""
    try:
        leaves = _read_sgx_leaves(host)
    except OSError:
        leaves = {}
    features = leaves.get(_FEATURES, Registers())
    cpu_has_sgx = features.ebx & _EBX_HAS_SGX
    flags = _kernel_flags(host)
    if not (cpu_has_sgx or flags):
        return
    is_on_in_bios = _size_of_sections(leaves) if cpu_has_sgx else "sgx" in flags
    release = host.read("/proc/sys/kernel/osrelease") or ""

    if not is_on_in_bios:
        cause = "the CPU has SGX, but it is off in the BIOS"
        remedy = (
            f"Set SGX to Enabled there, not Software Controlled, and give it memory (PRMRR). {_IF_UNWANTED}"
        )
    elif cpu_has_sgx and not features.ecx & _ECX_HAS_LAUNCH_CONTROL:
        cause = "the CPU has SGX without flexible launch control (FLC), which the kernel's driver needs"
        remedy = f"Use a CPU that has it, or look for a newer BIOS that offers it. {_IF_UNWANTED}"
    elif _predates_driver(release):
        cause = f"the CPU has SGX, but Linux {release} is too old to have the driver"
        remedy = "Boot Linux 5.11 or later."
    elif flags == {"sgx"}:
        cause = "the CPU has SGX, but the kernel has no flexible launch control (FLC), which its driver needs"
        remedy = "Set the BIOS's SGX launch control policy to Unlocked, if it offers that."
    elif "sgx" not in flags:
        cause = "the CPU has SGX and its memory, but the kernel has turned it off"
        remedy = (
            "`dmesg | grep -i sgx` says if the BIOS has locked it or its launch control. "
            "Otherwise take nosgx off the kernel's command line, or boot one built with CONFIG_X86_SGX."
        )
    else:
        cause = f"the CPU has SGX, but the kernel has no driver for it: {problem}"
        remedy = "Boot Linux 5.11 or later, built with CONFIG_X86_SGX."
    yield Finding("warning", "SGX", cause, remedy)


def _kernel_flags(host: Host) -> set[str]:
    """The kernel clears the flags of what the firmware has turned off, and old kernels do not know them."""
    line = re.search(r"^flags\s*:(.*)", host.read("/proc/cpuinfo") or "", re.MULTILINE)
    return {"sgx", "sgx_lc"}.intersection(line[1].split()) if line else set()


def _predates_driver(release: str) -> bool:
    version = re.match(r"(\d{1,4})\.(\d{1,4})", release)
    return version is not None and (int(version[1]), int(version[2])) < _FIRST_KERNEL_WITH_DRIVER


def check_dev_mount(host: Host) -> Iterator[Finding]:
    """An enclave's code is mapped from the device file. A granted file is in the container's own /dev."""
    mountinfo = host.read("/proc/1/mountinfo") or ""
    options_by_mount = re.findall(r"^(?:\S+ ){4}/dev (\S+)", mountinfo, re.MULTILINE)
    if options_by_mount and "noexec" in options_by_mount[-1].split(","):
        cause = (
            "/dev is mounted noexec, so no enclave loads on the host itself, as an aesmd service's do, "
            "or in a pod that mounts the host's /dev"
        )
        yield Finding("warning", "SGX", cause, "Run `mount -o remount,exec /dev`, now and at every boot.")
