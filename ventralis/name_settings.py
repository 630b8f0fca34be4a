"""Keeping names as they were typed. YAML would read 01 as 1, 010 as 8, and no as False."""

import copy
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

PARSER_MODE = "yaml_with_names"
# Settings whose value is a name or a list of names, at any depth of a config.
_NAME_KEYS = frozenset(
    {"blanks", "categories", "rois", "subjects", "words", "prompts"}
    | {"band", "by", "group_by", "hemisphere", "layer", "name", "roi", "series", "subject"}
)
_NULL_TAG = "tag:yaml.org,2002:null"
_WORD = re.compile(r"[!-~]+")  # No number or boolean has a space or a non-ASCII character.


def quote_name_flags(args: list[str]) -> list[str]:
    """`--data.subjects [01]` -> `--data.subjects ["01"]`. `PARSER_MODE` covers nested names."""
    quoted = []
    for previous, arg in zip(["", *args], args, strict=False):
        flag, equals, value = arg.partition("=") if arg.startswith("--") else ("", "", arg)
        key = (flag or previous).removeprefix("--").removesuffix("+").rpartition(".")[2]
        is_name_list = key in _NAME_KEYS and value.lstrip().startswith("[")
        quoted.append(flag + equals + _quote_names(value, is_name=True) if is_name_list else arg)
    return quoted


def _quote_names(text: str, is_name: bool = False) -> str:
    """Quote the names in a YAML document; with `is_name`, the document itself is a list of them."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return text  # The parser reports it.
    nodes = {node.end_mark.index: node for node in _find_names(root, is_name, set())}
    for end, node in sorted(nodes.items(), reverse=True):
        # Counted from the end, since an anchor may precede the value.
        text = text[: end - len(node.value)] + json.dumps(node.value) + text[end:]
    return text


def _find_names(node: Any, is_name: bool, visited: set[tuple[int, bool]]) -> Iterator[Any]:
    """The plain scalar nodes that hold a name which YAML may read as a number or a boolean."""
    if (id(node), is_name) in visited:  # Through an alias
        return
    visited.add((id(node), is_name))
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            is_name_key = str(key.value).removesuffix("+").rpartition(".")[2] in _NAME_KEYS
            yield from _find_names(value, is_name_key, visited)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _find_names(item, is_name, visited)
    elif is_name and node.style is None and node.tag != _NULL_TAG and _WORD.fullmatch(node.value):
        yield node


def _load_yaml(text: str) -> Any:
    return copy.deepcopy(_load_cached_yaml(text))  # The parser modifies containers in place.


@lru_cache(1024)  # The parser loads each nested string setting dozens of times.
def _load_cached_yaml(text: str) -> Any:
    return get_loader("yaml")(_quote_names(text))


set_loader(PARSER_MODE, _load_yaml, exceptions=(yaml.YAMLError,))
