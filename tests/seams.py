"""Holds the package's three seams, and its table of names: `python -m tests.seams`. It is part of `make lint`."""

import ast
import re
import sys
from pathlib import Path

from accelerate_fsdp2_ext.patches.table import LOGS_CHECKPOINTS, PATCHES, READS, SWAPS

PACKAGE = Path(__file__).parents[1] / "accelerate_fsdp2_ext"

_FILE_FUNCTIONS = re.compile(
    r"(io\.)?open|shutil\.\w+|glob\.\w+|os\.(open|l?stat|listdir|scandir|walk|rename|replace|remove|unlink|rmdir|mkdir"
    r"|makedirs|fsync|chmod|chown|access|path\.(l?exists|isdir|isfile|islink|getsize))"
)
_FILE_METHODS = set(
    "exists is_dir is_file is_symlink iterdir glob rglob stat lstat mkdir rmdir unlink rename touch chmod "
    "read_bytes read_text write_bytes write_text symlink_to".split()
)
# These read a script, scratch files of their own, and /proc.
_NOT_CHECKPOINT_FILES = ("run.py", "supervision.py", "cli/job.py", "cli/demo.py", "ranks/heartbeat.py")

_DEVICE_NAMES = re.compile(
    r"torch\.(cuda|accelerator|xpu|mps|get_device_module)|.*\.(is_cuda|is_cpu|pin_memory|is_pinned|cuda|cpu)"
)
_DEVICE_WORDS = {"cpu", "cuda", "xpu", "mps", "nccl", "gloo"}
# In these, "cpu" is a word of the file format or a parameter of accelerate's.
_USE_THE_WORD_OTHERWISE = ("format/manifest.py", "storage/capture.py", "patches/cpu_ranks.py", "patches/table.py")

# These may use the private names of accelerate and transformers, but no more of torch's than any other file.
_ADAPTERS = ("patches/", "pretrained/")
_NOT_TORCHS = {"_replace", "_asdict", "_fields", "_exit", "_popen", "_forkserver", "_preload_modules", "_init_weights"}
_SWAPPED = {name for swaps in SWAPS.values() for swap in swaps for name in swap.names.split()}
_LISTED = {name for rows in READS.values() for row in rows for name in row.names.split()} | _SWAPPED
_LISTED |= {patch.name.rpartition(".")[2] for patches in PATCHES.values() for patch in patches} | {*LOGS_CHECKPOINTS}
# A key of torch's state dicts, an attribute of a class of ours, and a folder.
_NO_ATTRIBUTES = {"_extra_state", "_slots", "_run_record"}


def _is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in _NOT_TORCHS


def _torchs_private_names():
    """Those that compat.py knows to be torch's."""
    return set(re.findall(r"\b_[a-z]\w+", (PACKAGE / "compat.py").read_text()))


def breaches(file, source):
    tree, torchs = ast.parse(source), _torchs_private_names()
    own = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    own.add("_trainer")  # which a subclass of `Training` inherits
    own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    suffixes = {each for call in calls if getattr(call.func, "attr", "").endswith("swith") for each in ast.walk(call)}
    suffixes |= {each for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for each in node.values}
    for node in ast.walk(tree):
        rules = {
            "only fs/ touches files": not file.startswith(("fs/", *_NOT_CHECKPOINT_FILES)) and _touches_files(node),
            "only device.py knows accelerators": file != "device.py" and _knows_devices(node, file),
            "only compat.py uses torch's private names": file != "compat.py"
            and _is_private_use(node, file, own, torchs),
            "every swap is in patches/table.py": _is_unlisted_swap(node),
            "every private name of another library is in patches/table.py": file != "compat.py"
            and node not in suffixes
            and _is_unlisted_name(node, file, own),
        }
        yield from (f"{file}:{node.lineno}: {rule}" for rule, is_broken in rules.items() if is_broken)


def _touches_files(node):
    if not isinstance(node, ast.Call) or ast.unparse(node.func).startswith("paths."):
        return False
    return bool(_FILE_FUNCTIONS.fullmatch(ast.unparse(node.func))) or getattr(node.func, "attr", "") in _FILE_METHODS


def _knows_devices(node, file):
    if isinstance(node, ast.Constant):
        return node.value in _DEVICE_WORDS and not (node.value == "cpu" and file in _USE_THE_WORD_OTHERWISE)
    if isinstance(node, ast.keyword):
        return node.arg in ("pin_memory", "non_blocking") and not isinstance(node.value, ast.Attribute)
    return isinstance(node, ast.Attribute) and bool(_DEVICE_NAMES.fullmatch(ast.unparse(node)))


def _is_private_use(node, file, own, torchs):
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".").split(".") for each in node.names]
        return any(path[0] == "torch" and any(map(_is_private, path)) for path in paths)
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
        return getattr(node.args[1], "value", None) in torchs
    if not isinstance(node, ast.Attribute) or not _is_private(node.attr) or node.attr in own:
        return False
    return (
        not file.startswith(_ADAPTERS)
        or node.attr in torchs
        or ast.unparse(node).startswith(("torch.", "dist.", "nn."))
    )


def _is_unlisted_swap(node):
    is_swap = isinstance(node, ast.Call) and ast.unparse(node.func) == "swapped"
    return is_swap and any(each.arg not in _SWAPPED for each in node.keywords)


def _is_unlisted_name(node, file, own):
    name = node.attr if isinstance(node, ast.Attribute) and file.startswith(_ADAPTERS) else getattr(node, "value", None)
    is_private = isinstance(name, str) and re.fullmatch(r"_(?!fsdp2_ext)[a-z]\w*", name) and _is_private(name)
    return bool(is_private) and name not in {*own, *_LISTED, *_NO_ATTRIBUTES}


if __name__ == "__main__":
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
    sys.exit("\n".join(line for file, source in sources.items() for line in breaches(file, source)) or 0)
