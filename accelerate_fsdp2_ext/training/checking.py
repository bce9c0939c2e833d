"""What passes between `fsdp2-ext check` and the ranks that it starts, by way of a folder on their node."""

import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import xxhash

from ..fs.paths import is_file, is_folder, local_path
from ..fs.store import read_file, store, write_file
from ..settings import CHECK, configure
from .verification import Step

UNBROKEN, RESUMED, REPEATED = "unbroken", "resumed", "repeated"
_SCRATCH = "_fsdp2_ext_check_"


class Outcome(msgspec.Struct):
    """Those of one start. They are the same on every node, so that all come to the same verdict."""

    problem: str | None = None
    saved_at: int = 0
    last: int = 0
    # By rank, the steps after the checkpoint. By name, a hash of each tensor at the end.
    steps: dict[int, list[Step]] = {}
    tensors: dict[str, str] = {}
    # The weights that came back otherwise from the export. None if it was not read back.
    export_differs: list[str] | None = None
    # Of one checkpoint, on the disk that gets the most of it, and how many the real run would keep there.
    nbytes: int = 0
    most_held: int = 0
    free_bytes: int | None = None
    seconds: dict[str, float] = {}
    machine: dict[str, Any] = {}


class Plan(msgspec.Struct):
    stage: str
    folder: str
    # The first start chooses it, since only the script knows its `output_dir`.
    scratch: str | None = None

    @classmethod
    def current(cls) -> "Plan":
        return cls(*os.environ[CHECK].split("\n", 2))

    @property
    def variables(self) -> dict[str, str]:
        return {CHECK: "\n".join(filter(None, [self.stage, self.folder, self.scratch]))}

    def redirect(self, args: Any) -> None:
        """The scratch folder is on the disk that the real run would use, since its speed and its room are measured."""
        real = local_path(args.output_dir or ".")
        if not real.name.startswith(_SCRATCH):
            home = next(filter(is_folder, (real, *real.parents)))
            args.output_dir = self.scratch or str(home / f"{_SCRATCH}{xxhash.xxh32_hexdigest(os.fsencode(real))}")
            self._write("scratch", os.fsencode(args.output_dir))
        args.push_to_hub, args.report_to, args.resume_from_checkpoint = False, [], None
        configure(auto_resume=True, verify_resume=True, remote=None, save_every=None, stop_after=None)

    def refuse(self, reason: str) -> NoReturn:
        """The script would otherwise go through with all of its training."""
        self.report(Outcome(problem=reason))
        sys.exit(2)

    def noted_scratch(self) -> str | None:
        return os.fsdecode(read_file(path)) if is_file(path := Path(self.folder, "scratch")) else None

    def report(self, findings: Outcome) -> None:
        self._write(self.stage, msgspec.json.encode(findings))

    def reported(self) -> Outcome | None:
        path = Path(self.folder, self.stage)
        return msgspec.json.decode(read_file(path), type=Outcome) if is_file(path) else None

    def _write(self, name: str, data: bytes) -> None:
        """Any of the node's ranks may."""
        write_file(partial := Path(self.folder, f"{name}.{os.getpid()}"), data)
        store.move(partial, Path(self.folder, name))
