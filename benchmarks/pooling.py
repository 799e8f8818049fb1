"""Times sentence embeddings and a full-size Prithvi tile beside PyTorch and OpenVINO, at like precision.

PyTorch runs sentence-transformers, and the tests' plain Prithvi. OpenVINO lives in an environment of its own, with
`pip install optimum-intel`. Name its Python to include it.
"""

import argparse

import numpy as np
from encoder_engines import new_sentences, pytorch_sentences
from encoder_race import parser_of, race, show_header, show_row, show_times

BATCH_SIZES = {"float32": [16], "bfloat16": [32]}
"""The best for both peers, on two cores with AMX."""


def sentences(args: argparse.Namespace) -> None:
    exact = None
    for precision in args.precisions:
        sizes = args.batch_sizes or BATCH_SIZES[precision]
        settings = {
            "pytorch": [{"batch_size": size} for size in sizes],
            "openvino": [{"batch_size": size, "streams": streams} for size in sizes for streams in args.streams],
        }
        finishes = race("sentences", precision, args, settings, warm_up=True)
        show_times(f"all-MiniLM-L6-v2, 512 sentences, {precision}", finishes)
        if exact is None:
            exact = finishes["pytorch"].result if precision == "float32" else exact_embeddings()
        cosines = {engine: f"{least_cosine(finish.result, exact):.6f}" for engine, finish in finishes.items()}
        show_row("The least cosine to PyTorch's in float32", cosines)


def exact_embeddings() -> np.ndarray:
    return pytorch_sentences("float32")(new_sentences(0))


def least_cosine(some: np.ndarray, others: np.ndarray) -> float:
    some, others = some.astype(np.float64), others.astype(np.float64)
    return float(((some * others).sum(1) / np.linalg.norm(some, axis=1) / np.linalg.norm(others, axis=1)).min())


def tile(args: argparse.Namespace) -> None:
    for precision in args.precisions:
        show_times(f"Prithvi 300M, one 512 × 512 tile, {precision}", race("tile", precision, args, {}))


def main() -> None:
    cases = {"sentences": sentences, "tile": tile}
    parser = parser_of(__doc__, list(cases))
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="for the peers to try, each keeping its best")
    args = parser.parse_args()
    show_header()
    for name in args.only:
        cases[name](args)


if __name__ == "__main__":
    main()
