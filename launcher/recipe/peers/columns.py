"""Turn the columns of a file's datasets into `recipes.data.columns`, which is one mapping for all of them."""

from launcher.recipe.peers.datasets import TRAIN
from launcher.recipe.peers.translation import Dataset, PeerFile, Values

COLUMNS = "recipes.data.columns"
# Conversations and pairs with only these columns are detected. `text` is not: any other format in its rows would win.
_DETECTED_NAMES = {
    "messages": ("messages", "conversations"),
    "prompt": ("instruction", "prompt", "question"),
    "completion": ("output",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "images": ("images", "image"),
}


def _needs_mapping(dataset: Dataset) -> bool:
    return any(name not in _DETECTED_NAMES.get(part, ()) for part, name in dataset.columns.items())


def _extra_columns(dataset: Dataset) -> list[str]:
    """Return the columns that are read besides the mapped ones. No mapping turns them off."""
    if not dataset.columns or "text" in dataset.columns:
        return []
    names = ["input"] if dataset.columns.get("prompt") in ("instruction", "question") else []
    if "prompt" in dataset.columns:
        names += ["context", "history"]
    if dataset.columns.keys() - {"images"} == {"messages"}:
        names += ["chosen", "rejected"]
    return [name for name in (*names, "system", "tools") if name != dataset.context]


def _describe(dataset: Dataset) -> str:
    return f"{dataset.key} ({', '.join(dataset.columns.values()) or 'no columns named'})"


def _mapping(file: PeerFile, datasets: list[Dataset]) -> dict[str, str]:
    """Return the mapping that all the datasets share, or else the only one that cannot be left to detection.

    Any other mix is refused, unless the user has set the columns.
    """
    training = file.datasets.get(TRAIN, [])
    unusual = list(filter(_needs_mapping, datasets))
    if TRAIN in file.overridden:
        if all(dataset in training for dataset in unusual):
            return {}
        problem = f"the columns of its validation data would apply to {TRAIN} too"
    elif all(dataset.columns == datasets[0].columns for dataset in datasets):
        return datasets[0].columns
    elif not unusual:
        return {}
    else:
        mapping = unusual[0].columns
        # A mapping applies to every file that has its columns, and Alpaca's files often have a `text` column too.
        if unusual[0] in training and "text" not in mapping and all(each.columns == mapping for each in unusual):
            return mapping
        problem = "its datasets name their columns differently"
    if not any(key.startswith(COLUMNS) for key in file.overridden):
        file.refuse(
            str(file.report.origins.get(TRAIN, datasets[0].key)),
            f"{problem}: {', '.join(map(_describe, datasets))}. Give them the same names, and list them in "
            f"{TRAIN}. Or add '{COLUMNS}={{}}' to have each file's columns detected, or {COLUMNS}.prompt=NAME and "
            "so on for unusual names.",
        )
    return {}


def column_values(file: PeerFile) -> Values:
    """Return the mapping for the training and validation data, and add to the warning what is left to detection."""
    in_use = (to for to in file.datasets if to == TRAIN or (to in file.values and to not in file.overridden))
    datasets = [dataset for to in sorted(in_use) for dataset in file.datasets[to]]
    if not datasets:
        return {}
    mapping = _mapping(file, datasets)
    if detected := [dataset for dataset in datasets if not mapping or dataset.columns != mapping]:
        file.report.notes.append(
            f"Columns are detected or taken from {COLUMNS}, and may not be the file's, for: "
            f"{', '.join(map(_describe, detected))}. `hyperlaunch data` shows what is trained."
        )
    if extra := sorted({name for dataset in datasets for name in _extra_columns(dataset)}):
        file.report.notes.append(f"Whatever the file says, rows may also use these columns: {', '.join(extra)}.")
    return {f"{COLUMNS}.{part}": name for part, name in mapping.items()}
