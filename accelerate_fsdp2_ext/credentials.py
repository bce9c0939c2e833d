"""Keeping credentials out of the files that we write and the messages that we give."""

import copy
import enum
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

_MASK = "***"
_SECRET_NAME = re.compile(
    r"(?<![a-z])(token|keys?|sig|sas|auth|pass|pwd)(?![a-z])|secret|passw|signature|credential|authorization|apikey"
    r"|cookie",
    re.IGNORECASE,
)
# A password may hold a slash, as AWS's secret keys do. `Path` drops one of the slashes after the scheme.
_USER = re.compile(r"(?<=\w:/)(/?)(?:[^/\s:@]*:[^\s@]*|[^/\s@]*)@(?:[^/\s@]*@)*")
_QUERY = re.compile(r"(\w:/[^\s?]*)\?(\S*)")
# A name that ends like this may also be that of a special token, or of a key into a dataset's rows.
_AMBIGUOUS_NAME = re.compile(r"(?:.+_)?(?:token|keys?)", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(
    r"^token$|(?:^|_)(?:sig|sas|auth|pass|pwd)$|secret|passw|passphrase|credential|authorization|apikey|cookie|webhook"
    r"|(?:api|access|auth|bearer|hub|hf|license|private|refresh|session|wandb)_(?:token|key)s?(?:_|$)",
    re.IGNORECASE,
)
# Such a setting says where a credential is, or has a checksum.
_REFERENCE_NAME = re.compile(
    r"(?:.+_)?(?:env|var|name|file|path|dir|revision|commit|fingerprint|sha\d*|hash|checksum|id)", re.IGNORECASE
)
_WORD = r"(?:[A-Z]?[a-z]{1,12}+|[A-Z]{1,12}+)(?:\d{1,2}(?![A-Za-z\d]))?"
# A few words as in "answerKey", an identifier as in "IMAGE_0001", "/no_think" and "Assistant:", punctuation, or text
# with a character that no credential has, as in "<|im_end|>".
_HARMLESS_TEXT = re.compile(
    rf"(?:{_WORD}[_./-]?){{0,4}}+|/?{_WORD}(?:_(?:{_WORD}|\d{{1,4}})){{0,7}}:?|\W{{1,5}}|.*[<\[\s].*", re.DOTALL
)
# A value after its name, as in "NAME=value", "--name value", "name: value" and JSON. It has the value's first word.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?:--(?P<option>[\w-]++)(?:=|[\s\\]++(?!--))"""
    r"""|(?P<name>[\w-]++)(?:\\?["']\s*:|\\?["']?\s*=(?!=)|(?P<colon>:)) *+)"""
    r"""(?:\\?(?P<quote>["']))?(?i:(?:apikey|basic|bearer|token) )?(?P<value>[^\s"'\\,;&()]{1,128}+)"""
)
# A value that begins like this is a switch or a count, whatever its name.
_LITERAL = re.compile(r"(?i:true|false|none|null)(?:[/}\]]|$)|\d{1,3}(?:[}\]]|/[a-z_]+(?:[=./]|$)|$)")
# An item of a list that is shorter is no credential, unless it follows an option.
_MIN_UNLABELLED_LENGTH = 12
_HEXADECIMAL_KEY = re.compile(r"[0-9a-fA-F]{32,}")
# The formats of the common services' keys, a private key, a header, and any long random string.
_CREDENTIAL_TEXT = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:sk|xai|pplx|nvapi|glpat|xox[a-z])-"
    r"(?=[\w-]{0,64}?(?:[A-Z]|\d{4}|(?=[a-z\d]{8})[a-z]*+\d))[\w-]{8,}"
    r"|(?:hf|gh[pousr]|gsk|r8)_[A-Za-z0-9]{16,}|(?:github_pat|sk_live|sk_test|wandb_v1)_\w{16,}|A[KS]IA[0-9A-Z]{16}"
    r"|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|Bearer [\w.~+/=-]{8,}|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
    r"|https://(?:hooks\.slack\.com|discord\.com/api/webhooks)/\S+|(?<=/v\d/)[0-9a-f]{32,}"
    r"|(?=[A-Za-z0-9]*[a-z][0-9])(?=[A-Za-z0-9]*[0-9][A-Z])[A-Za-z0-9]{32,})"
)
_DIGEST = re.compile(r"<hash [0-9a-f]{12}>")


def _to_snake_case(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(name))


def _is_secret_name(name: object) -> bool:
    """Return whether a setting of this name may be a credential."""
    return _SECRET_NAME.search(_to_snake_case(name)) is not None


def _is_credential(name: object, text: str) -> bool:
    """Return whether `text` is a credential, given the name of its setting."""
    name = _to_snake_case(name)
    if _REFERENCE_NAME.fullmatch(name):
        return False
    if _CREDENTIAL_NAME.search(name):
        return True
    return bool(_AMBIGUOUS_NAME.fullmatch(name) and not _HARMLESS_TEXT.fullmatch(text))


def _mask_assignments(text: str) -> str:
    """Return `text` with each credential masked that follows its name. After a colon, a word is taken for prose."""
    start = 0
    while match := _ASSIGNMENT.search(text, start):
        start = match.start("value")  # a value may hold further assignments
        value = match["value"]
        is_ordinary = _LITERAL.match(value) or (match["colon"] and _HARMLESS_TEXT.fullmatch(value))
        if not is_ordinary and _is_credential(match["option"] or match["name"], value):
            terminators = match["quote"] or r"\s\"'"
            text = text[:start] + re.sub(f"[^{terminators}]*", _MASK, text[start:], count=1)
    return text


def _is_named_by(previous_item: object, item: object) -> bool:
    """Return whether two items of a sequence may be a name and its value, as in a header or a command line."""
    if not (isinstance(previous_item, str) and isinstance(item, str) and re.fullmatch(r"[\w-]+", previous_item)):
        return False
    if previous_item.startswith("--"):
        return not item.startswith("--")
    return len(item) >= _MIN_UNLABELLED_LENGTH and not _HARMLESS_TEXT.fullmatch(item.rpartition(" ")[2])


def is_secret_query(query: str) -> bool:
    """In a bucket's keys, a question mark is otherwise a character like any other."""
    return any(map(_is_secret_name, re.findall(r"([^&=]*)=", query)))


def redact(text: str) -> str:
    """The text without the user names, passwords and signatures of the URLs in it."""
    text = _USER.sub(rf"\1{_MASK}@", text)
    return _QUERY.sub(lambda url: f"{url[1]}?{_MASK}" if is_secret_query(url[2]) else url[0], text)


def digest(text: str) -> str:
    """Enough to notice that a text has changed. A digest is its own digest."""
    if _DIGEST.fullmatch(text):
        return text
    return f"<hash {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]}>"


def scrubbed(value: Any, name: object = "", *, is_hashed: bool = False) -> Any:
    """Return a copy of a setting for comparisons and messages. Text under any name such as `token` is None in it."""

    def clean_text(names: tuple[object, ...], text: str) -> str | None:
        if any(map(_is_secret_name, names)):
            return None
        return digest(redact(text)) if is_hashed or _CREDENTIAL_TEXT.search(text) else redact(text)

    return _replace_text(value, (name,), clean_text, ())


def remove_credentials(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `settings` that a script can use again. Only credentials are None or masked in it."""

    def clean_text(names: tuple[object, ...], text: str) -> str | None:
        is_hexadecimal_key = _HEXADECIMAL_KEY.fullmatch(text) and not _REFERENCE_NAME.fullmatch(str(names[-1]))
        if is_hexadecimal_key or _CREDENTIAL_TEXT.fullmatch(text) or any(_is_credential(name, text) for name in names):
            return None
        return _mask_assignments(_CREDENTIAL_TEXT.sub(_MASK, redact(text)))

    return _replace_text(settings, (), clean_text, ())


def _replace_text(
    value: Any,
    names: tuple[object, ...],
    clean_text: Callable[[tuple[object, ...], str], str | None],
    ancestor_ids: tuple[int, ...],
) -> Any:
    """Return a copy of `value` in which `clean_text` has replaced each text, given the `names` that lead to it."""
    if isinstance(value, enum.Enum) or id(value) in ancestor_ids:
        return value
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)
        clean = clean_text(names, text)
        return value if clean == text else clean
    ancestor_ids = (*ancestor_ids, id(value))
    if type(value) in (list, tuple, set, frozenset):
        items = []
        for previous_item, item in itertools.pairwise([None, *value]):
            is_named = isinstance(value, Sequence) and _is_named_by(previous_item, item)
            item_names = (*names, str(previous_item).lstrip("-")) if is_named else names
            items.append(_replace_text(item, item_names, clean_text, ancestor_ids))
        return type(value)(items)
    if not (isinstance(value, dict) or _holds_settings(value)):
        return value
    result = copy.copy(value)
    members = result if isinstance(result, dict) else vars(result)
    for key, item in list(members.items()):
        members[key] = _replace_text(item, (*names, key), clean_text, ancestor_ids)
    return result


def _holds_settings(value: Any) -> bool:
    home = type(value).__module__.partition(".")[0]
    return hasattr(value, "__dict__") and not callable(value) and home not in ("builtins", "torch", "accelerate")
