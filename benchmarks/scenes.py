"""Peak memory of `spanwise segment` on a whole Sentinel-2 product, beside that on one tile: python scenes.py [MODEL]

The product is synthetic, in a file for each band at 10 and 20 m. With no model it uses the tests' tiny one.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.windows import Window

SIDE = 10980
METRES = {"B02": 10, "B03": 10, "B04": 10, "B8A": 20, "B11": 20, "B12": 20, "SCL": 20}
FORMATS = {
    "jp2": {"driver": "JP2OpenJPEG", "reversible": "yes", "quality": 100, "blockxsize": 1024, "blockysize": 1024},
    "tif": {"driver": "GTiff", "compress": "deflate"},  # in strips, the worst layout for tiles
}
TINY_MODEL = Path(__file__).parents[1] / "tests" / "data" / "prithvi-tiny"


def write_band(path: Path, side: int, metres: int, seed: int) -> None:
    """Fields of 600 m with noise on them, and an empty corner such as a swath's edge leaves."""
    generator, draft, field = np.random.default_rng(seed), path.with_suffix(".draft"), 600 // metres
    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(metres, 0, 499980, 0, -metres, 5000040)}
    with rasterio.open(draft, "w", "GTiff", side, side, 1, dtype="uint16", **place) as file:
        for top in range(0, side, field):
            window = Window(0, top, side, min(field, side - top))
            fields = generator.integers(3, 10, side).repeat(field)[:side]
            values = fields if path.stem == "SCL" else 400 * fields + generator.integers(-999, -900, (field, side))
            values = np.broadcast_to(values, (field, side))[: window.height] * (np.arange(side) > side // 4 - top)
            file.write(values.astype(np.uint16), 1, window=window)
    rasterio.shutil.copy(draft, path, **FORMATS[path.suffix[1:]])
    draft.unlink()


def peak_megabytes(*arguments: object) -> float:
    process = subprocess.Popen([sys.executable, "-m", "spanwise", "segment", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("spanwise segment failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=TINY_MODEL)
    parser.add_argument("--format", choices=FORMATS, default="jp2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        product, mask = Path(scratch, "product"), Path(scratch, "mask.tif")
        product.mkdir()
        if (writer := os.fork()) == 0:  # a child inherits its parent's peak, so the parent must stay small
            for seed, (name, metres) in enumerate(METRES.items()):
                write_band(product / f"{name}.{options.format}", SIDE * 10 // metres, metres, seed)
            os._exit(0)
        os.waitpid(writer, 0)
        base = peak_megabytes(options.model, product, mask, "--bbox", "560000,4940000,565120,4945120")
        plain = peak_megabytes(options.model, product, mask)
        full = peak_megabytes(options.model, product, mask, "--clouds", "--probabilities", "--polygons", "--preview")
    print(f"One tile: {base:.0f} MB. The product: {plain - base:.0f} MB more, and with every output {full - base:.0f}.")


if __name__ == "__main__":
    main()
