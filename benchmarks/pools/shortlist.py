"""From a table of URLs without embeddings to candidate lists for 31 classes, with nothing cached.

Each caption is the start of one real caption joined to the end of another, so nearly all differ.
"""

import random
from pathlib import Path

from domainbridge.core.settings import resolve_settings
from domainbridge.core.storage import replacing
from domainbridge.index.build import build_index, drop_index
from domainbridge.index.search import search_index

from .material import arguments, office_names, real_captions, save, timed, work_folder
from .scale import peak_gb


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


def main() -> None:
    given = arguments(__doc__, rows=3_000_000, k=1500)
    table, names = str(derived_table(given.data, given.rows)), office_names(given.data)
    settings = resolve_settings({"index.embed_rows": 0})
    drop_index(table)
    index, reading = timed(lambda: build_index(table, settings))
    found, first = timed(lambda: search_index(index, names, given.k, settings))
    _, again = timed(lambda: search_index(index, names, given.k, settings))
    figures = {"rows": given.rows, "k": given.k, "hits": sum(map(len, found))}
    figures |= {"index s": reading, "search s": first, "total s": round(reading + first, 2)}
    save("shortlist", figures | {"search again s": again, "peak GB": peak_gb()}, given)


if __name__ == "__main__":
    main()
