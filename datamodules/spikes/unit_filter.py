"""The condition `data.units`. It has Python's syntax, but is interpreted and never executed."""

import ast
import operator
import re
import unicodedata
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.table_numbers import MISSING_TEXTS
from datamodules.io.tables import Table, normalize_text
from datamodules.readers.spikes.pooling import format_label

# Per unit: true, false, or NA where a missing value leaves the result open
Condition = Callable[[pd.DataFrame], "pd.Series[bool]"]
_ORDERINGS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_QUOTED_TEXT = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")
_BOOLEAN_NUMBERS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_INFINITIES = {"inf": np.inf, "+inf": np.inf, "infinity": np.inf, "-inf": -np.inf}
_SYNTAX = (
    "Compare a column with a number or quoted text (==, !=, <, <=, >, >=, in [...], not in [...], "
    "is None), and combine comparisons with and, or, not and parentheses."
)


class UnitFilter:
    """A condition on the columns of a table of units. The constructor validates its syntax."""

    def __init__(self, text: str) -> None:
        self.text = text
        # A name in backticks is replaced by an identifier, since it may contain any character.
        self._quoted_names: dict[str, str] = {}
        try:
            source = _QUOTED_TEXT.sub(self._replace_quoted_name, normalize_text(text).strip())
            self._condition = self._compile(ast.parse(f"({source}\n)", mode="eval").body)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            raise InputError(f"`data.units` is {text!r}, which is invalid. {_SYNTAX}") from error

    def evaluate(self, units: pd.DataFrame) -> "pd.Series[bool]":
        """Return per row True or False, or NA if the result depends on a missing value."""
        return self._condition(units)

    def _replace_quoted_name(self, match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        self._quoted_names[identifier := f"_quoted_{len(self._quoted_names)}"] = match[2]
        return identifier

    def _compile(self, node: ast.expr) -> Condition:
        match node:
            case ast.BoolOp(op=op, values=operands):
                return _combine(list(map(self._compile, operands)), isinstance(op, ast.And))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _negate(self._compile(operand))
            case ast.Compare(left=left, ops=ops, comparators=others):
                pairs = zip(ops, pairwise([left, *others]), strict=True)
                return _combine([self._compile_comparison(op, *pair) for op, pair in pairs], True)
            case ast.Name():
                return _negate(self._compile_comparison(ast.Eq(), node, ast.Constant(False)))
        raise ValueError(f"Unsupported node {type(node).__name__}")

    def _compile_comparison(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> Condition:
        is_membership = isinstance(op, ast.In | ast.NotIn)
        if is_swapped := not (isinstance(left, ast.Name) or is_membership):
            left, right = right, left
        if not isinstance(left, ast.Name):
            raise ValueError("A comparison needs a column")
        name, literal = self._quoted_names.get(left.id, left.id), ast.literal_eval(right)
        values = (
            list(literal)
            if is_membership and isinstance(literal, list | tuple | set)
            else [literal]
        )
        is_numeric = all(isinstance(value, int | float) for value in values)
        is_ordering = type(op) in _ORDERINGS
        is_text = all(isinstance(value, str) for value in values) and not is_ordering
        if not (is_numeric or is_text or (literal is None and not is_ordering)):
            raise ValueError(f"Cannot compare with {literal!r}")

        def compare(units: pd.DataFrame) -> "pd.Series[bool]":
            texts = _get_column(units, name)
            if literal is None:
                return texts.str.lower().isin(MISSING_TEXTS).astype("boolean")
            if not is_numeric:
                return _match_texts(texts, values)
            numbers = _parse_numbers(texts)
            if is_ordering:
                operands = (literal, numbers) if is_swapped else (numbers, literal)
                result: pd.Series[bool] = _ORDERINGS[type(op)](*operands)
            else:
                result = numbers.isin(list(map(float, values)))
                _check_matches(
                    texts, [v for v in values if is_membership and not (numbers == v).any()]
                )
            return result.astype("boolean").mask(numbers.isna())

        return _negate(compare) if isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot) else compare


def _combine(conditions: list[Condition], is_conjunction: bool) -> Condition:
    combine = operator.and_ if is_conjunction else operator.or_
    return lambda units: reduce(combine, (condition(units) for condition in conditions))


def _negate(condition: Condition) -> Condition:
    return lambda units: ~condition(units)


def _get_column(units: pd.DataFrame, name: str) -> "pd.Series[str]":
    """Return a column as text. The name may differ in case, and `area` may stand for `roi`."""
    columns = [str(column) for column in units]
    candidates = [name, *(column for column in columns if column.casefold() == name.casefold())]
    for column in [*candidates, *["roi"] * (name.lower() == "area")]:
        if column in units:
            values = units[column]
            texts = list(map(format_label, values.to_numpy()))
            return pd.Series(texts, units.index, name=column).mask(values.isna(), "")
    raise InputError(
        f"`data.units` names the column '{name}', but the units have only "
        f"{format_truncated_list(sorted(columns, key=str.lower), 80)}."
    )


def _parse_numbers(texts: "pd.Series[str]") -> "pd.Series[float]":
    """Parse a column as a table's numbers are parsed. Quality metrics may also be infinite."""
    lower = texts.str.lower()
    infinities = lower.map(_INFINITIES).astype(float)
    finite = texts.mask(lower.isin(_BOOLEAN_NUMBERS), lower.map(_BOOLEAN_NUMBERS))
    name, frame = str(texts.name), finite.where(infinities.isna(), "").to_frame()
    try:
        numbers = Table.from_frame(frame, "the table of units", name).parse_numbers([name])[:, 0]
    except InputError as error:
        raise InputError(f"`data.units` compares '{name}' with a number, but in {error}") from error
    return infinities.fillna(pd.Series(numbers, texts.index))


def _match_texts(texts: "pd.Series[str]", values: list[str]) -> "pd.Series[bool]":
    """Match in any case. A cell of `roi` may list several names, separated by `;`."""
    names = texts.str.split(";").explode().str.strip() if texts.name == "roi" else texts
    names = names.str.normalize("NFKC").str.casefold()
    keys = {value: unicodedata.normalize("NFKC", value).casefold() for value in values}
    _check_matches(texts, [value for value, key in keys.items() if not (names == key).any()])
    result = names.isin(keys.values()).groupby(level=0).any()
    return result.astype("boolean").mask(~result & texts.str.lower().isin(MISSING_TEXTS))


def _check_matches(texts: "pd.Series[str]", unmatched: list[Any]) -> None:
    if unmatched:
        raise InputError(
            f"`data.units` names {format_truncated_list(map(repr, unmatched))}, which no unit "
            f"has in '{texts.name}'. The values are "
            f"{format_truncated_list(sorted(set(texts) - {''}), 40) or 'all missing'}."
        )
