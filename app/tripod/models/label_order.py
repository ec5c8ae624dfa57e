"""Matches the labels that a user gives to a model's outputs, with the help of the model's own class names.

A model that was trained on folders called 1, 2 ... 12 has its outputs in the order 1, 10, 11, 12, 2 ..., because
training libraries sort folders as text. A label file that is keyed by those folders has to be put in that order.
"""

import re
from collections.abc import Sequence

from tripod.models.class_names import plain
from tripod.models.labels import Names, in_order

_LEADING_NUMBER = re.compile(r"\d+(?=[\s:.,)-])")


def arrange(names: Names, own_lists: Sequence[Sequence[str]], notes: list[str]) -> list[str]:
    """Returns the labels in the order of the outputs, and adds to `notes` any doubt about that order.

    `own_lists` are the class names that the model's own files give. Raises `ValueError` if the labels have no order.
    """
    keyed = {plain(key): name for key, name in _keyed(names).items()}
    for own in own_lists:
        keys = [plain(each) for each in own]
        if len(set(keys)) == len(keys) and keyed.keys() >= set(keys) and not _repeats(names, own):
            if _is_out_of_number_order(keys) or len(keys) < len(keyed):
                notes.append(
                    f"the labels were matched by their keys to the model's own class names ({_first(own)}); "
                    "if the keys are the numbers of its outputs, give the labels as a plain list instead"
                )
            return [keyed[key] for key in keys]
    labels = in_order(names)
    notes += _doubts(names, labels, [own for own in own_lists if len(own) == len(labels)])
    return labels


def _keyed(names: Names) -> dict[str, str]:
    """Returns the labels by their keys, or an empty mapping if they have none.

    A line such as "1 rose" is a whole name, but its number may still be that of a folder.
    """
    if isinstance(names, dict):
        return names
    keyed = {found[0]: name for name in names if (found := _LEADING_NUMBER.match(name))}
    return keyed if len(keyed) == len(names) else {}


def _repeats(names: Names, own: Sequence[str]) -> bool:
    """Returns whether the labels only number the model's own names, so that their keys are outputs, not folders."""
    return isinstance(names, dict) and list(own) == [names.get(str(output)) for output in range(len(names))]


def _doubts(names: Names, labels: list[str], own_lists: Sequence[Sequence[str]]) -> list[str]:
    given = [plain(label) for label in labels]
    for own in own_lists:
        keys = [plain(each) for each in own]
        if keys != given and sorted(keys) == sorted(given):
            return [
                f"the labels ({_first(labels)}) are the model's own class names ({_first(own)}) in another order; "
                "unless the model's own order is wrong, remove the labels setting"
            ]
        if keys != given and _is_out_of_number_order(keys):
            return [
                f"the model's outputs are the classes {_first(own)}, and the labels were taken to be in that order; "
                'if they are in number order, key them by those numbers, as in {"1": "rose", "2": "lily"}'
            ]
    if not own_lists and isinstance(names, dict) and {"1", "10"} <= names.keys() and "0" not in names:
        return [
            "the labels are numbered from 1, and were taken in number order. If the numbers are the folders that the "
            "model was trained on, its outputs are probably in the order 1, 10, 11 ... 2; list the labels in that order"
        ]
    return []


def _is_out_of_number_order(keys: list[str]) -> bool:
    return all(key.isdecimal() for key in keys) and keys != sorted(keys, key=int)


def _first(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (" ..." if len(names) > 5 else "")
