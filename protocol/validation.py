"""pydantic's findings as our own sentences, which name a field as the user wrote it."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

# By pydantic's error type, or else its first word. Braces name entries of the error's context.
_PROBLEMS = {
    "missing": "is required",
    "extra_forbidden": "is not a known field",
    "none_required": "is not supported",
    "string": "must be a string",
    "int": "must be an integer",
    "float": "must be a number",
    "finite_number": "must be a finite number",
    "bool": "must be true or false",
    "list": "must be a list",
    "tuple": "must be a list",
    "dict": "must be an object",
    "model": "must be an object",
    "callable": "must be a function",
    "literal_error": "must be {expected}",
    "enum": "must be {expected}",
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "int_parsing_size": "is too large",
    "too_short": "needs {min_length} or more entries",
    "too_long": "has more than {max_length} entries",
    "string_too_short": "must not be empty",
    "string_too_long": "has more than {max_length} characters",
    "string_pattern_mismatch": "must match {pattern}",
    "string_unicode": "holds a lone surrogate, which is no character",
    "json": "must be JSON text",
    "pattern": "must be a regular expression",
    "time": "must be a duration, such as PT30S",
    "value_error": "{error}",
}
# How pydantic's locations name the branch of a union that was tried.
_BRANCH = re.compile(r"str|int|float|bool|none|callable|constrained-\w+|[\w-]+\[.*\]")


def describe(error: ValidationError) -> tuple[list[str], str, object]:
    """The path to the first field that is wrong, what is wrong with it, and its value if it has one."""
    findings = error.errors(include_url=False)
    first = findings[0]["loc"]
    union_at = next((at for at, part in enumerate(first) if _BRANCH.fullmatch(str(part))), None)
    rivals = (
        findings[:1] if union_at is None else [each for each in findings if each["loc"][:union_at] == first[:union_at]]
    )
    # Of a union's branches, the one that got furthest is the one that was meant.
    finding = max(rivals, key=lambda each: (len(_path(each)), not _problem(each).startswith("must be ")))
    path, problem = _path(finding), _problem(finding)
    if problem.startswith("must be "):
        kinds = (_problem(each).removeprefix("must be ") for each in rivals if _path(each) == path)
        problem = f"must be {' or '.join(dict.fromkeys(kinds))}"
    if finding["loc"][-1:] == ("[key]",):
        return path[:-1], f"each key {problem}", finding["input"]
    return path, problem, None if finding["type"] == "missing" else finding["input"]


def _path(finding: ErrorDetails) -> list[str]:
    return [str(part) for part in finding["loc"] if part != "[key]" and not _BRANCH.fullmatch(str(part))]


def _problem(finding: ErrorDetails) -> str:
    kind = finding["type"]
    context = {
        name: f"{value:g}" if isinstance(value, float) else value for name, value in finding.get("ctx", {}).items()
    }
    return (_PROBLEMS.get(kind) or _PROBLEMS.get(kind.partition("_")[0], "is not valid")).format(**context)
