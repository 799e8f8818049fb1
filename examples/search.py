"""Finds documents with an embedder, then reranks the best with a cross-encoder."""

from spanwise import LLM

query = "Why can't I drive to the village?"
documents = [
    "Cats sleep for most of the day.",
    "You cannot drive to the village because a flood has closed the road.",
    "The village holds a market on Saturdays.",
    "Driving lessons start at nine.",
]

cosines = [result.outputs.score for result in LLM("sentence-transformers/all-MiniLM-L6-v2").score(query, documents)]
found = [document for _, document in sorted(zip(cosines, documents, strict=True), reverse=True)[:3]]
scores = [result.outputs.score for result in LLM("cross-encoder/ms-marco-MiniLM-L6-v2").score(query, found)]
for score, document in sorted(zip(scores, found, strict=True), reverse=True):
    print(f"{score:6.2f}  {document}")
