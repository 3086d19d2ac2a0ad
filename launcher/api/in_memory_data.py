"""Write in-memory data, such as a pandas frame, to files that a job can read and a recipe can name."""

import base64
import io
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from launcher.data.cache import content_hash
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.support.errors import Refusal, refusing_os_errors

_DATA_FOLDER = ".data"  # Under base_results_dir, where no run's name starts with a dot.
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")
_VALIDATION_SPLITS = ("validation", "val", "dev")


def _is_path(source: Any) -> bool:
    items = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _is_from(library: str, source: Any) -> bool:
    """Return whether the object's class is from a library, without importing it: the caller may not have it."""
    return any(kind.__module__.partition(".")[0] == library for kind in type(source).__mro__)


def _image_url(image: Any) -> str:
    """Return a Pillow image, or the bytes of a picture's file, as a `data:` URL."""
    if not isinstance(image, bytes):
        content = io.BytesIO()  # PNG loses nothing, and TIFF has the modes that PNG lacks.
        is_png = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        image.save(content, "PNG" if is_png else "TIFF", exif=image.getexif())
        image = content.getvalue()
    return f"data:image/*;base64,{base64.b64encode(image).decode()}"


def _to_json_value(value: Any) -> Any:
    if _is_from("PIL", value) or (isinstance(value, bytes) and value.startswith(_IMAGE_STARTS)):
        return _image_url(value)
    if hasattr(value, "tolist"):  # Of numpy or torch.
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"a {type(value).__name__} is neither text, a number, a list nor a dictionary")


def _frame_rows(frame: Any) -> Iterable[dict[str, Any]]:
    if not frame.columns.is_unique:
        raise TypeError("two columns have the same name")
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _write_rows(rows: Iterable[Any], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise TypeError(f"record {number} is a {type(row).__name__}, and should be a dictionary")
            try:
                file.write(json.dumps(dict(row), ensure_ascii=False, default=_to_json_value) + "\n")
            except (TypeError, ValueError) as error:
                raise TypeError(f"in record {number}, {error}") from None


def _write_split(source: Any, stem: Path) -> Path:
    if _is_from("datasets", source) and hasattr(source, "__len__"):
        import pyarrow.parquet

        # Arrow pads nested objects with nulls, which only our Parquet reader takes out again.
        pyarrow.parquet.write_table(source.with_format("arrow")[:], stem.with_suffix(".parquet"))
        return stem.with_suffix(".parquet")
    if _is_from("pandas", source) and hasattr(source, "columns"):
        source = _frame_rows(source)
    elif isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise TypeError(f"a {type(source).__name__} is not a list of records, a pandas frame or a `datasets` object")
    _write_rows(source, stem.with_suffix(".jsonl"))
    return stem.with_suffix(".jsonl")


def _unpack_dataset_dict(data: dict[str, Any]) -> dict[str, Any]:
    """Take the training and validation data out of a DatasetDict."""
    splits = data["train"]
    if not (isinstance(splits, Mapping) and _is_from("datasets", splits)):
        return data
    if "train" not in splits:
        raise Refusal(f"train: the splits are {', '.join(splits)}. Give the one to train on, as in data['NAME'].")
    own = next((splits[name] for name in _VALIDATION_SPLITS if name in splits), None)
    return {"train": splits["train"], "val": own if data["val"] is None else data["val"]}


def stage_records(data: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """Return each split's path. Splits that are in memory are written into `scratch`."""
    paths = {}
    for split, source in _unpack_dataset_dict(data).items():
        try:
            if source is not None:
                paths[split] = source if _is_path(source) else _write_split(source, scratch / split)
        except TypeError as error:
            raise Refusal(f"{split}: {error}.") from None
    return paths


def keep_records(config: Config, scratch: Path) -> Config:
    """Move the staged files beside the runs, named by their content, so that a saved recipe and `resume` find them."""
    moved = {}
    for staged in scratch.iterdir():
        kept = Path(config.base_results_dir, _DATA_FOLDER, f"{staged.stem}-{content_hash(staged)[:16]}{staged.suffix}")
        with refusing_os_errors(f"Cannot write {kept}", "Check base_results_dir."):
            if not kept.exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                # The move may be a copy from another disk, and a half-written file must not have the final name.
                Path(shutil.move(staged, kept.with_name(f".{scratch.name}.partial"))).replace(kept)
        moved[f"recipes.data.{staged.stem}"] = str(kept)
    return with_overrides(config, moved) if moved else config
