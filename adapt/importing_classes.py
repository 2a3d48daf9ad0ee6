"""Match a model's outputs to the user's classes."""

import re
from collections import Counter
from collections.abc import Sequence

from ..core.classes import Classes, match_key, some_of
from ..core.errors import UserError


def match_outputs(
    names: Sequence[str] | None, outputs: int, classes: Classes | None
) -> dict[str, int]:
    """Each class's label and its output: by name if the model has names, and else by position."""
    if names is None:
        names = [f"LABEL_{number}" for number in range(outputs)]
    if classes is None:
        if all(name.startswith("LABEL_") for name in names):
            raise UserError(
                f"The model does not name its {len(names)} classes: give them with --classes, "
                "in the order of its outputs."
            )
        return _own_labels(names)
    named = {match_key(name): output for name, output in _own_labels(names).items()}
    if named.keys() == set(map(match_key, classes.labels)):
        return {label: named[match_key(label)] for label in classes.labels}
    numbers = [re.sub("^LABEL_", "", name) for name in names]
    if set(numbers) != set(map(str, range(len(names)))):
        raise _name_mismatch(names, classes.labels)
    if len(names) != len(classes):
        raise UserError(
            f"The model has {len(names)} outputs, and {len(classes)} classes were named "
            f"({some_of(classes.labels)}): name one class for each output, in order."
        )
    return {label: numbers.index(str(number)) for number, label in enumerate(classes.labels)}


def _own_labels(names: Sequence[str]) -> dict[str, int]:
    """A name that two outputs share, like ImageNet's "crane", gets each one's number."""
    uses = Counter(map(match_key, names))
    return {
        name if uses[match_key(name)] == 1 else f"{name} ({output})": output
        for output, name in enumerate(names)
    }


def _name_mismatch(names: Sequence[str], labels: Sequence[str]) -> UserError:
    its, yours = set(map(match_key, names)), set(map(match_key, labels))
    only_its = some_of([name for name in names if match_key(name) not in yours])
    only_yours = some_of([label for label in labels if match_key(label) not in its])
    return UserError(
        f"The model's {len(names)} classes are not the {len(labels)} that were named (only in the "
        f"model: {only_its}; only in yours: {only_yours}): use its names, or leave --classes out."
    )
