import pytest

from spanwise import LLM
from tests.support.scenes import COUNTS, PRITHVI, read_raster, write_raster


@pytest.fixture(scope="package")
def prithvi():
    with LLM(PRITHVI) as llm:
        yield llm


@pytest.fixture
def mapped(prithvi, tmp_path_factory):
    """Maps a scene, and gives its probabilities and its result."""

    def run(scene, llm=prithvi, **options):
        folder = tmp_path_factory.mktemp("out")
        options = {"tile": 64, "probabilities": folder / "p.tif", "use_tqdm": False} | options
        result = llm.segment(scene, folder / "mask.tif", **options)
        return read_raster(folder / "p.tif"), result

    return run


@pytest.fixture
def plain(mapped, tmp_path_factory):
    """The probabilities of `COUNTS` as one file of reflectance, which test_command.py checks against PyTorch."""
    scene = write_raster(tmp_path_factory.mktemp("plain") / "plain.tif", COUNTS / 10000)
    return lambda **options: mapped(scene, **options)[0]
