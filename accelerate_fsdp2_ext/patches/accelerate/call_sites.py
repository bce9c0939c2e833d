"""Whether two calls of a script are in the same loop, which tells a loader that is prepared for each epoch."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_LIBRARIES = ("accelerate", __name__.partition(".")[0])


class CallSite:
    """The position of each of the script's frames at the moment at which this object is made."""

    def __init__(self) -> None:
        self._offsets = {(id(frame), frame.f_code): frame.f_lasti for frame in _iterate_script_frames()}

    def __reduce__(self) -> Any:
        return type(None), ()

    def list_running_loops(self) -> list[str]:
        """Return the script's loops that contain both this call site and the present call."""
        return [name for name, contains_call_site in self._iterate_loops() if contains_call_site]

    def list_entered_loops(self) -> list[str]:
        """Return the script's loops that contain the present call and not this call site."""
        return [name for name, contains_call_site in self._iterate_loops() if not contains_call_site]

    def _iterate_loops(self) -> Iterator[tuple[str, bool]]:
        """Yield a name for each loop around the present call, and whether that loop contains this call site too."""
        for frame in _iterate_script_frames():
            earlier_offset = self._offsets.get((id(frame), frame.f_code), -1)
            for index, loop in enumerate(_list_loops(frame.f_code)):
                if frame.f_lasti in loop:
                    yield f"{frame.f_code.co_name} {index}", earlier_offset in loop


def _iterate_script_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=64)
def _list_loops(code: CodeType) -> list[range]:
    """Return the bytecode offsets of each loop. An exception handler also jumps backward, but to a later line."""
    lines = {offset: line or 0 for start, end, line in code.co_lines() for offset in range(start, end)}
    jumps = [instruction for instruction in dis.get_instructions(code) if instruction.opname == "JUMP_BACKWARD"]
    return [range(jump.argval, jump.offset) for jump in jumps if lines[jump.argval] <= lines[jump.offset]]
