"""Inference of the columns' roles from the names in an edge list's header."""

import re
from itertools import pairwise

Endpoints = tuple[int, int]  # the columns of the source and the target, counted from 0

# These match keys: names in lower case, with only their letters and digits.
_NOUN = "(node|vertex)?(id|idx|index)?"
# A bare "start" or "end" is more often a time than a vertex.
_SOURCE = re.compile(f"{_NOUN}(source|src|from|origin){_NOUN}|(start|init)(node|id|nodeid)")
_TARGET = re.compile(
    f"{_NOUN}(target|tgt|dst|dest|destination|to){_NOUN}|(end|term)(node|id|nodeid)"
)
# Two names are a pair if they differ only by the first two of these, as a prefix or suffix. A name
# with the third would make them part of a series, such as the columns of a matrix.
_PAIRS = (
    ("1", "2", "3"),
    ("0", "1", "2"),
    ("a", "b", "c"),
    ("i", "j", "k"),
    ("u", "v", None),
    ("row", "col", None),
    ("row", "column", None),
    ("from", "to", None),
    ("start", "end", None),
    ("src", "dst", None),
    ("source", "target", None),
    ("origin", "destination", None),
    ("sender", "receiver", None),
    ("sender", "recipient", None),
    ("follower", "followee", None),
    ("citing", "cited", None),
)
_VERTEX = re.compile("(node|vertex)(id)?")
_TIME = "(start|end|from|to|created|updated)?(timestamp|timeset|date|datetime|year|ts)"
_ROW_NUMBER = r"|unnamed\d+|index|idx|(edge|link|row|object|osm|f)id"
_NO_WEIGHT = re.compile(
    f"{_ROW_NUMBER}|{_TIME}|id|row|edge|key|name|label|type|(is|un)?directed|oneway"
)
# The first pattern that matches any column wins.
_WEIGHTS = (re.compile("(edge)?weights?"), re.compile("w|wt|value|cost|length|dist(ance)?"))
_NO_VERTEX = re.compile(
    f"{_ROW_NUMBER}|{_TIME}|(start|end|from|to)?time|(edge)?weights?|wt|value|cost|length"
    "|dist(ance)?|count|rating|degree|label|type|(is|un)?directed"
)


def key(name: str) -> str:
    """Normalise a name: drop its case, its punctuation, a unit in brackets and Neo4j's `:type`."""
    bare = re.sub(r"(?<=\w)(\s?[(\[][^(\[]*[)\]]|:(int|long|float|double))$", "", name.lower())
    return re.sub(r"[\W_]", "", bare)


def named_endpoints(keys: list[str]) -> Endpoints | None:
    """Return the source and target columns, if the names identify them unambiguously."""
    sources, targets = _matching(_SOURCE, keys), _matching(_TARGET, keys)
    found = _pairs(keys)
    if len(sources) == len(targets) == 1:
        ends = sources[0], targets[0]
        # "from" and "to" may be dates, beside a pair of vertices.
        bare = (keys[ends[0]], keys[ends[1]]) == ("from", "to")
        return None if bare and any(pair < ends for pair in found) else ends
    if len(found) != 1:
        return None
    ((source, target),) = found
    agrees = sources in ([], [source]) and targets in ([], [target])
    return (source, target) if agrees else None


def only_possible_endpoints(keys: list[str]) -> Endpoints | None:
    """Return the only two columns that can hold vertices, unless their names look reversed."""
    candidates = _candidates(keys)
    if len(candidates) != 2:
        return None
    source, target = candidates
    if _TARGET.fullmatch(keys[source]) or _SOURCE.fullmatch(keys[target]):
        return None
    if _stem(keys[target], keys[source], set(keys)) is not None:
        return None
    return None if keys[source] == "id" and len(keys) > 2 else (source, target)


def numbers_rows(name_key: str) -> bool:
    return name_key == "id" or re.fullmatch(_ROW_NUMBER, name_key) is not None


def may_be_source(name_key: str) -> bool:
    return not (name_key == "id" or _NO_VERTEX.fullmatch(name_key) or _TARGET.fullmatch(name_key))


def named_weights(keys: list[str], ends: Endpoints) -> list[int]:
    for pattern in _WEIGHTS:
        if columns := [column for column in _matching(pattern, keys) if column not in ends]:
            return columns
    return []


def may_be_weight(name_key: str) -> bool:
    return not _NO_WEIGHT.fullmatch(name_key)


def _matching(pattern: re.Pattern[str], keys: list[str]) -> list[int]:
    return [column for column, each in enumerate(keys) if pattern.fullmatch(each)]


def _candidates(keys: list[str]) -> list[int]:
    found = [column for column, each in enumerate(keys) if not _NO_VERTEX.fullmatch(each)]
    # "w" is a vertex in "v, w", and a weight in any later column.
    return found[:2] + [column for column in found[2:] if keys[column] != "w"]


def _pairs(keys: list[str]) -> list[Endpoints]:
    """Return the adjacent candidate columns with paired names, such as `u, v` or `node1, node2`."""
    candidates, known = _candidates(keys), set(keys)
    first_vertex = min(_matching(_VERTEX, keys), default=len(keys))
    found = []
    for place, (source, target) in enumerate(pairwise(candidates)):
        stem = _stem(keys[source], keys[target], known)
        if stem is None or source > first_vertex or keys[source].isdecimal():
            continue
        # Further right, a pair such as lat1 and lat2 is more likely an attribute.
        leads = place == 0 and keys[source] != "start"
        if leads or keys[source] == "u" or stem == "v" or re.search("node|vertex|id$", stem):
            found.append((source, target))
    return found


def _stem(first: str, second: str, known: set[str]) -> str | None:
    """Return the common part of two names if they are a pair, and otherwise None."""
    for one, two, three in _PAIRS:
        for stem, form in (
            (first.removesuffix(one), "{0}{1}"),
            (first.removeprefix(one), "{1}{0}"),
        ):
            is_pair = (first, second) == (form.format(stem, one), form.format(stem, two))
            if is_pair and not (three and form.format(stem, three) in known):
                return stem
    return None
