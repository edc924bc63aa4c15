import re
from collections import Counter
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "yolonsa"
MAX_MODULES_PER_DIRECTORY = 15
POSIX_ONLY_PATTERN = re.compile(
    r"\b(import|from) (fcntl|grp|pty|pwd|resource|termios)\b|\b(pass_fds|preexec_fn|send_signal|AF_UNIX)\b"
    r"|\bos\.(fork|getuid|kill|killpg|mkfifo|nice|posix_\w+|pread|pwrite|sched_\w+|setsid|statvfs|sysconf|uname)\b"
    r"|\bsignal\.(alarm|pthread_\w+|setitimer|SIG(ALRM|CHLD|HUP|KILL|PIPE|QUIT|USR\d))\b"
)


def test_no_package_directory_exceeds_the_module_limit():
    module_counts = Counter(path.parent for path in PACKAGE_DIRECTORY.rglob("*.py") if path.name != "__init__.py")
    directory, module_count = module_counts.most_common(1)[0]
    assert module_count <= MAX_MODULES_PER_DIRECTORY, f"Split {directory} into subpackages."


def test_package_uses_no_posix_only_interface():
    matches = {path: POSIX_ONLY_PATTERN.search(path.read_text("utf-8")) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    assert {path: match[0] for path, match in matches.items() if match} == {}
