"""What retrieval tells the report: `summary.json` and the thumbnails that it names.

    format             1
    alphas             ["0.1", "0.4", "0.7"]: the keys used below, rising
    steps              ["t2t", "style", "concept", "relevance", "gmm", "kept"], in order; a
                       researcher's own filters add "custom" before "kept"
    funnel             {label: {alpha: {step: images left after that step}}}, for every class
    kept               {label: [sorted pool ids kept at any alpha]}, for every class
    k                  T2T hits asked for per class
    candidates         distinct images that reached the filters
    images             distinct images kept at any alpha
    target_mean        the mean CLIP embedding of the target images, of unit length
    download_failures  {cause: count}
    notes              [sentence]
    galleries          for at most 12 classes, each
                       {"label": label, "target": [thumbnail], "kept": {alpha: [thumbnail]},
                        "rejected": {step: [thumbnail]}}
                       with at most 4 thumbnails in a list, and only steps that rejected some

A thumbnail is `{"file": "thumbnails/<digest>.jpg", "caption": text}`, at most 96 pixels a side,
with `file` relative to the summary. Labels, ids and captions are strangers' text: escape them.
"""
