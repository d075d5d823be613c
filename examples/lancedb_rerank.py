"""LanceDB finds the candidates and elip re-ranks them: python examples/lancedb_rerank.py MODEL PHOTOS OUT "a query"."""

import sys
from pathlib import Path

import lancedb

from elip import Index

model, photos, out, query = sys.argv[1:]
paths = sorted(Path(photos).glob("*.[jp][pn]g"))
names = [path.name for path in paths]

# Once: the database gets the first-stage vectors, and elip keeps what it needs to re-rank each image.
index = Index.build([], Path(out, "elip"), model)
index.add(names, paths)
rows = [{"name": name, "vector": vector} for name, vector in zip(names, index.vectors(names).numpy(), strict=True)]
table = lancedb.connect(Path(out, "lancedb")).create_table("photos", rows, mode="overwrite")

# For each query:
candidates = table.search(index.model.encode_text(query)[0].numpy()).distance_type("cosine").limit(20).to_list()
for hit in index.rerank(query, [row["name"] for row in candidates], limit=5):
    print(hit["id"], f"was number {hit['rank_before']}")
