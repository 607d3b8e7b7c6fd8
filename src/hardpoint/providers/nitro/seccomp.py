"""The seccomp profile for enclave pods: what a container runtime allows by default, and vsock.

The runtimes' default profiles refuse AF_VSOCK, through which nitro-cli and proxies talk to an enclave.
A profile cannot extend another, so this one lists every call. It has those that containerd 1.7 and 2 both
allow to a 64-bit program with no capabilities, on x86-64 or arm64. A runtime skips names that it lacks.
"""

import errno
import functools
import json
from typing import Any

_ALWAYS_ALLOWED = {
    "opening and closing": """
        open openat openat2 creat close close_range dup dup2 dup3 fcntl flock ioctl pipe pipe2
        name_to_handle_at memfd_create memfd_secret""",
    "reading and writing": """
        read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek sendfile splice tee
        vmsplice copy_file_range readahead fadvise64 fallocate truncate ftruncate cachestat
        sync syncfs fsync fdatasync sync_file_range io_setup io_destroy io_submit io_cancel io_getevents
        io_pgetevents""",
    "directories and names": """
        getcwd chdir fchdir getdents getdents64 mkdir mkdirat rmdir mknod mknodat link linkat unlink unlinkat
        symlink symlinkat readlink readlinkat rename renameat renameat2""",
    "attributes of files": """
        stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 umask
        chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utime utimes utimensat futimesat
        getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr listxattr llistxattr flistxattr
        removexattr lremovexattr fremovexattr""",
    "waiting for events": """
        select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
        eventfd eventfd2 inotify_init inotify_init1 inotify_add_watch inotify_rm_watch fanotify_mark""",
    "memory": """
        brk mmap munmap mremap mprotect msync madvise mincore remap_file_pages membarrier map_shadow_stack
        mlock mlock2 mlockall munlock munlockall pkey_alloc pkey_free pkey_mprotect process_mrelease""",
    "processes": """
        fork vfork execve execveat exit exit_group wait4 waitid getpid getppid getpgid getpgrp setpgid
        getsid setsid pidfd_open prctl arch_prctl modify_ldt getrlimit setrlimit prlimit64 getrusage times
        ptrace process_vm_readv process_vm_writev""",
    "threads": """
        gettid set_tid_address get_thread_area set_thread_area get_robust_list set_robust_list rseq
        futex futex_waitv futex_wait futex_wake futex_requeue""",
    "scheduling": """
        sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr sched_getparam
        sched_setparam sched_getscheduler sched_setscheduler sched_get_priority_max sched_get_priority_min
        sched_rr_get_interval getpriority setpriority ioprio_get ioprio_set getcpu""",
    "signals": """
        kill tkill tgkill pidfd_send_signal pause sigaltstack signalfd signalfd4 restart_syscall rt_sigaction
        rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_tgsigqueueinfo rt_sigreturn rt_sigsuspend
        rt_sigtimedwait""",
    "identity and confinement": """
        getuid geteuid getresuid getgid getegid getresgid getgroups setuid setreuid setresuid setfsuid
        setgid setregid setresgid setfsgid setgroups capget capset seccomp
        landlock_create_ruleset landlock_add_rule landlock_restrict_self""",
    "time": """
        time gettimeofday clock_gettime clock_getres clock_adjtime adjtimex nanosleep clock_nanosleep alarm
        getitimer setitimer timer_create timer_delete timer_gettime timer_settime timer_getoverrun
        timerfd_create timerfd_gettime timerfd_settime""",
    "sockets": """
        socketpair bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
        sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg""",
    "System V and POSIX IPC": """
        shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
        mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr""",
    "the system": "uname sysinfo getrandom",
}
_AF_ALG = 38  # The newest runtimes refuse the kernel's cryptography sockets too.
_AF_MAX = 46
_NEW_NAMESPACE_FLAGS = 0x7E020000  # These are CLONE_NEWNS, CGROUP, UTS, IPC, USER, PID and NET.
# These are PER_LINUX, PER_LINUX32, each of them with UNAME26, and the value that only asks.
_PERSONALITIES = (0x0, 0x8, 0x20000, 0x20008, 0xFFFFFFFF)


@functools.cache
def profile() -> str:
    """The profile as JSON, in the form that both containerd and CRI-O read."""
    names = sorted(name for group in _ALWAYS_ALLOWED.values() for name in group.split())
    rules = [
        {"names": names, "action": "SCMP_ACT_ALLOW"},
        # A filter compares 64 bits and the kernel reads 32, so "not equal" would let AF_ALG through.
        _allow_if("socket", "SCMP_CMP_LT", _AF_ALG),
        *(_allow_if("socket", "SCMP_CMP_EQ", family) for family in range(_AF_ALG + 1, _AF_MAX)),
        _allow_if("clone", "SCMP_CMP_MASKED_EQ", _NEW_NAMESPACE_FLAGS),  # None of them may be set.
        *(_allow_if("personality", "SCMP_CMP_EQ", value) for value in _PERSONALITIES),
        # A filter cannot see the flags of clone3. On this error, C libraries fall back to clone.
        {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS},
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}, indent=2) + "\n"


def _allow_if(call: str, comparison: str, value: int) -> dict[str, Any]:
    """A rule on the call's first argument."""
    condition = {"index": 0, "op": comparison, "value": value}
    return {"names": [call], "action": "SCMP_ACT_ALLOW", "args": [condition]}
