"""The exception for invalid input, and helpers that format its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Invalid user input. The message names the cause and the fix."""


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items and count the rest: 'a, b, c and 7 more'."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def format_exception(error: BaseException, limit: int = 300) -> str:
    """Format an exception's message as one line, truncated after `limit` characters."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."


@contextmanager
def translate_errors(problem: str, fix: str, *error_types: type[Exception]) -> Iterator[None]:
    """Raise the block's `error_types` as `InputError("problem: cause. fix")`."""
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        raise InputError(f"{problem}: {format_exception(error).rstrip('.')}. {fix}") from error
