"""From a table of URLs without embeddings to candidate lists for 31 classes, with nothing cached.

Each caption is the start of one real caption joined to the end of another, so nearly all differ.
"""

import random
from pathlib import Path

import typer

from domainbridge.core.settings import resolve_settings
from domainbridge.core.storage import replacing
from domainbridge.index.build import build_index, drop_index
from domainbridge.index.search import search_index

from .material import office_names, peak_gb, real_captions, save, timed, work_folder


def derived_table(data: Path, rows: int) -> Path:
    """A headerless TSV, as CC3M's is."""
    path, draw = work_folder() / f"derived-{rows}.tsv", random.Random(0)
    if not path.exists():
        words = [caption.split() for caption in real_captions(data)]
        starts = [" ".join(caption[: (len(caption) + 1) // 2]) for caption in words]
        ends = [" ".join(caption[(len(caption) + 1) // 2 :]) for caption in words]
        with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
            for row in range(rows):
                caption = f"{draw.choice(starts)} {draw.choice(ends)}"
                file.write(f"{caption}\thttps://images.example/photos/{row:012}.jpg\n")
    return path


def main(data: Path, rows: int = 3_000_000, k: int = 1500) -> None:
    """Index a table derived from DATA's captions, and search it twice."""
    table, names = str(derived_table(data, rows)), office_names(data)
    settings = resolve_settings({"index.embed_rows": 0})
    drop_index(table)
    index, reading = timed(lambda: build_index(table, settings))
    found, first = timed(lambda: search_index(index, names, k, settings))
    _, again = timed(lambda: search_index(index, names, k, settings))
    figures = {"rows": rows, "k": k, "hits": sum(map(len, found))}
    figures |= {"index s": reading, "search s": first, "total s": round(reading + first, 2)}
    save("shortlist", figures | {"search again s": again, "peak GB": peak_gb()})


if __name__ == "__main__":
    typer.run(main)
