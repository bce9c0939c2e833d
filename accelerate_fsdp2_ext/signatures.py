"""Signature inspection that accepts annotations which cannot be evaluated."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _SIGNATURE_OPTIONS = {"annotation_format": Format.FORWARDREF}
else:
    _SIGNATURE_OPTIONS: dict[str, Any] = {}


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, with a `ForwardRef` for each annotation that cannot be evaluated.

    Since Python 3.14, `inspect.signature` evaluates deferred annotations by default, which raises `NameError` for a
    type that is imported under `TYPE_CHECKING`.
    """
    return inspect.signature(function, **_SIGNATURE_OPTIONS)
