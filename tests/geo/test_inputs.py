"""The same ground, in each form that it is delivered or saved in, gives the same map."""

import shutil

import numpy as np
import pytest
import rasterio
import rasterio.warp
import torch
from numpy.testing import assert_allclose

from spanwise import InvalidInputError
from spanwise.geo.band_names import SENTINEL_STACKS
from spanwise.geo.metadata import first_date
from tests.support.scenes import COUNTS, DEVIATIONS, MEANS, SENTINEL, write_raster, write_vrt

CLOSE = {"atol": 2e-4, "equal_nan": True}
LOSSLESS = {"driver": "JP2OpenJPEG", "reversible": "yes", "quality": 100}
OTHER = np.full((64, 64), 777, np.uint16)
LANDSAT = (COUNTS / 10000 + 0.2) / 2.75e-5


def stack(names, wanted):
    """`COUNTS` under the `wanted` names, among other bands."""
    return np.stack([COUNTS[wanted.index(name)] if name in wanted else OTHER for name in names])


def write_bands(folder, pattern="{}.tif", names=SENTINEL, values=COUNTS, **settings):
    return [
        write_raster(folder / pattern.format(name), own, **settings) for name, own in zip(names, values, strict=True)
    ]


def write_safe(parent, offset=1000):
    """A Level 2A product: most bands at two resolutions, and quality masks that are named after bands."""
    product = parent / "S2A_MSIL2A_20230105T101401_N0509_R022_T31TEL_20230105T133000.SAFE"
    granule = product / "GRANULE" / "L2A_T31TEL_A039370_20230105T101359"
    at_20 = dict(zip(SENTINEL, [OTHER[::2, ::2]] * 3 + list(COUNTS[3:, ::2, ::2] + offset), strict=True))
    at_10 = dict(zip(["B02", "B03", "B04", "B08"], [*(COUNTS[:3] + offset), OTHER], strict=True))
    at_20["SCL"] = np.full((32, 32), 4, np.uint8)
    at_20["SCL"][0, :5] = 3, 8, 9, 10, 11
    for metres, bands in ((10, at_10), (20, at_20)):
        for name, values in bands.items():
            path = granule / f"IMG_DATA/R{metres}m/T31TEL_20230105T101401_{name}_{metres}m.jp2"
            write_raster(path, values, metres, **LOSSLESS)
    write_raster(granule / "QI_DATA/MSK_DETFOO_B02.jp2", OTHER, **LOSSLESS)
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{at}">-{offset}</BOA_ADD_OFFSET>' for at in range(13))
    (product / "MTD_MSIL2A.xml").write_text(
        '<n1:Level-2A_User_Product xmlns:n1="urn:product"><n1:General_Info><PRODUCT_START_TIME>2023-01-05T10:14:01.024Z'
        '</PRODUCT_START_TIME><BOA_QUANTIFICATION_VALUE unit="none">10000</BOA_QUANTIFICATION_VALUE>'
        f"<BOA_ADD_OFFSET_VALUES_LIST>{offsets}</BOA_ADD_OFFSET_VALUES_LIST></n1:General_Info></n1:Level-2A_User_Product>"
    )
    return product


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ([f"B{number:02}" for number in range(1, 13)] + ["B8A"], SENTINEL),
        ([*SENTINEL_STACKS[12], "SCL"], "B2 B3 B4 B8A B11 B12"),
        ("b12 b11 b8a b4 b3 b2", "b2 b3 b4 b8a b11 b12"),
        ("red green blue nir nir08 swir16 swir22", "blue green red nir08 swir16 swir22"),
        ("SWIR-2 SWIR-1 NIR Red Green Blue", "Blue Green Red NIR SWIR-1 SWIR-2"),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B6 SR_B7 ST_B10", "SR_B2 SR_B3 SR_B4 SR_B5 SR_B6 SR_B7"),
        ("SR_B7 SR_B1 SR_B2 SR_B3 SR_B4 SR_B5", "SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B7"),
        ("Band_4 Band_3 Band_2 Band_8A Band_11 Band_12", "Band_2 Band_3 Band_4 Band_8A Band_11 Band_12"),
        ([f"{name}, central wavelength 490 nm" for name in SENTINEL[::-1]], None),
        ([f"Band {number}" for number in range(1, 7)], "same"),
        ([f"b{number}" for number in range(1, 7)], "same"),
        ([f"stack.tif_Band_{number}" for number in range(1, 7)], "same"),
        ([f"band_{number}" for number in range(6)], "same"),
        (["Blue"] * 6, "same"),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B7 ST_B6", "SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B7"),
        (["SWIR2 (2.2 um)", "SWIR1 (1.6 um)", "NIR_mean", "R", "Green reflectance", "red_river_blue"], None),
        ("nir_1 swir_3 swir_2 nir_2 red green blue", "blue green red nir_2 swir_2 swir_3"),
    ],
    ids=str,
)
def test_bands_are_found_by_name(tmp_path, mapped, plain, names, wanted):
    names = names.split() if isinstance(names, str) else names
    wanted = names if wanted == "same" else wanted.split() if isinstance(wanted, str) else wanted or names[::-1]
    values = COUNTS if wanted is names else stack(names, wanted)
    chances, result = mapped(write_raster(tmp_path / "a.tif", values, descriptions=names))
    assert_allclose(chances, plain(), **CLOSE)
    assert ("by their names" in result.summary, result.warnings) == (wanted is not names, [])


def test_bands_may_be_given_by_name(tmp_path, mapped, plain):
    names = ["x", "B4", "B3", "B2", "B8", "long wave", "B12", "B8A"]
    chosen = ["B2", "B3", "B4", "B8", "long wave", "B12"]
    named = write_raster(tmp_path / "named.tif", stack(names, chosen), descriptions=names)
    usual = write_raster(tmp_path / "usual.tif", stack(SENTINEL_STACKS[13], ["B2", "B3", "B4", "B8", "B11", "B12"]))
    reversed_ = write_raster(tmp_path / "reversed.tif", COUNTS[::-1])
    for scene, bands in (
        (named, "b02,B03,red,B8,Long Wave,B12"),
        (usual, "B2,B3,B4,B8,B11,B12"),
        (reversed_, SENTINEL[::-1]),
    ):
        assert_allclose(mapped(scene, bands=bands)[0], plain(), **CLOSE)
    assert "a guess" in mapped(usual)[1].summary


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("a.tif", ["B02", "B03", "B04", "B08", "B11", "B12"]),
        ("a.tif", ["Blue", "", "", "", "", ""]),
        ("HLS.S30.cropped.tif", ["B02", "B03", "B04", "B05", "B06", "B07"]),
    ],
)
def test_a_stack_made_for_the_model_runs_with_a_warning(tmp_path, mapped, plain, file, names):
    chances, result = mapped(write_raster(tmp_path / file, COUNTS, descriptions=names))
    assert_allclose(chances, plain(), **CLOSE)
    assert f"and gets {names[0]}, " in result.warnings[0]


def test_a_guess_at_the_satellite_warns(tmp_path, mapped, plain):
    names = [f"B{number}" for number in range(1, 12)]
    chances, result = mapped(write_raster(tmp_path / "a.tif", stack(names, names[1:7]), descriptions=names))
    assert_allclose(chances, plain(), **CLOSE)
    assert "those of Landsat 8 or 9" in result.warnings[0]


def test_the_copernicus_browsers_bands(tmp_path, mapped, plain):
    values = np.stack([(COUNTS * 6.5535).round(), np.full_like(COUNTS, 65535)], 1).astype(np.uint16)
    write_bands(tmp_path, "2024-03-01-00_00_2024-03-01-23_59_Sentinel-2_L2A_{}_(Raw).tiff", values=values)
    chances, result = mapped(tmp_path)
    assert_allclose(chances, plain(dates="2024-03-01"), **CLOSE)
    assert "download floats" in result.warnings[0]


def test_clipped_bands_beside_whole_ones_and_terrain_of_another_date(tmp_path, mapped):
    expected, _ = mapped(write_raster(tmp_path / "cut_20240301.tif", COUNTS[:, :20, :20]))
    write_bands(tmp_path / "in", "{}_20240301.tif", SENTINEL[:3], COUNTS[:3, :20, :20])
    write_bands(tmp_path / "in", "{}_20m_20240301.tif", values=COUNTS[:, ::2, ::2], metres=20)
    write_bands(tmp_path / "in", "20110101_{}.tif", ["DEM", "SCL"], [OTHER] * 2)
    assert_allclose(mapped(tmp_path / "in")[0], expected, **CLOSE)
    with pytest.raises(InvalidInputError, match="no SCL"):
        mapped(tmp_path / "in", clouds=True)


def test_the_broad_infrared_does_not_stand_in_among_separate_files(tmp_path, mapped):
    names = ["B02", "B03", "B04", "B08", "B11", "B12"]
    with pytest.raises(InvalidInputError, match=r"lacks NIR_NARROW \(B8A\)"):
        mapped(write_bands(tmp_path / "apart", names=names))


@pytest.mark.parametrize(
    ("values", "settings", "options"),
    [
        (LANDSAT, {"scales": [2.75e-5] * 6, "offsets": [-0.2] * 6}, {}),
        (LANDSAT, {"descriptions": [f"SR_B{number}" for number in range(2, 8)]}, {}),
        (COUNTS * np.arange(1, 7, dtype=np.uint16)[:, None, None], {"scales": 1e-4 / np.arange(1, 7)}, {}),
        (COUNTS + 1000, {"offsets": [-1000] * 6}, {}),
        (COUNTS * 2, {"tags": {"scale_factor": 5e-5}}, {}),
        (COUNTS + 1000, {"tags": {"QUANTIFICATION_VALUE": 10000}, "band_tags": [{"RADIO_ADD_OFFSET": -1000}] * 6}, {}),
        (COUNTS + 1000, {"scales": [1e-4] * 6, "offsets": [-0.1] * 6}, {"offset": -0.1}),
        (COUNTS, {"scales": [1e-4] * 6, "offsets": [-0.1] * 6}, {"offset": 0}),
        (COUNTS / 10000, {"scales": [1e-4] * 6}, {"scale": 1}),
    ],
)
def test_a_declared_scale_is_applied_once_unless_one_is_given(tmp_path, mapped, plain, values, settings, options):
    chances, result = mapped(write_raster(tmp_path / "a.tif", values, **settings), **options)
    assert_allclose(chances, plain(), **CLOSE)
    assert not result.warnings


@pytest.mark.parametrize(
    ("values", "options", "named"),
    [
        (COUNTS, {"scale": 1}, "100% of it is outside"),
        (COUNTS // 5, {"offset": -0.1}, "of it is outside"),
        (COUNTS / 10000, {"scale": 1e-4}, "it averages"),
        (COUNTS + 1000, {}, "set offset to -0.1"),
        ((COUNTS // 20).astype(np.uint8), {}, "8-bit values"),
    ],
)
def test_implausible_reflectance_warns(tmp_path, mapped, caplog, values, options, named):
    (warning,) = mapped(write_raster(tmp_path / "a.tif", values), **options)[1].warnings
    assert named in warning
    assert warning in caplog.text


@pytest.mark.parametrize("form", ["zeros", "mask", "sidecar", "alpha", "float", "one band", "given"])
def test_missing_pixels(tmp_path, mapped, form):
    gaps = np.tri(64, 64, -30, bool)
    expected, _ = mapped(write_raster(tmp_path / "nan.tif", np.where(gaps, np.nan, COUNTS / 10000)))
    assert np.array_equal(np.isnan(expected[0]), gaps)
    path, options = tmp_path / "a.tif", {}
    if form == "zeros":
        write_raster(path, COUNTS * ~gaps)
    elif form in ("mask", "sidecar"):
        with (
            rasterio.Env(GDAL_TIFF_INTERNAL_MASK=form == "mask"),
            rasterio.open(write_raster(path, COUNTS), "r+") as file,
        ):
            file.write_mask(~gaps)
    elif form == "alpha":
        with rasterio.open(write_raster(path, np.concatenate([COUNTS, ~gaps[None]])), "r+") as file:
            file.colorinterp = [*file.colorinterp[:6], rasterio.enums.ColorInterp.alpha]
    elif form == "float":
        write_raster(path, np.where(gaps, -3.4e38, COUNTS).astype(np.float32), nodata=-3.4e38)
    elif form == "one band":  # under an offset, 0 is no reflectance
        values = COUNTS + 1000
        values[4, gaps] = 0
        write_raster(path, values, nodata=0, offsets=[-1000] * 6)
    else:
        write_raster(path, np.where(gaps, 7, COUNTS), nodata=COUNTS[0, 0, 0])
        options = {"nodata": 7}
    assert_allclose(mapped(path, **options)[0], expected, **CLOSE)


def test_clear_water_may_be_zero_in_one_band(tmp_path, mapped):
    values = COUNTS.copy()
    values[5, :9] = 0
    assert np.isfinite(mapped(write_raster(tmp_path / "a.tif", values, nodata=0))[0]).all()


def test_a_sentinel_product_in_each_way_that_it_is_named(tmp_path, mapped, plain):
    product, expected = write_safe(tmp_path / "downloads"), plain(dates="2023-01-05")
    archive = shutil.make_archive(tmp_path / "zipped" / "download", "zip", product.parent)
    (tmp_path / "links").mkdir()
    for path in product.glob("GRANULE/*/IMG_DATA/*/*"):
        (tmp_path / "links" / path.name).symlink_to(path)
    bands = sorted(product.glob("GRANULE/*/IMG_DATA/*/*"))
    for scene in (
        product,
        product.parent,
        archive,
        tmp_path / "zipped",
        tmp_path / "links",
        product / "MTD_MSIL2A.xml",
        bands,
    ):
        chances, result = mapped(scene)
        assert_allclose(chances, expected, **CLOSE)
    assert "offset -0.1, from MTD_MSIL2A.xml" in result.summary
    chances, result = mapped(product, clouds=True)
    expected[:, :2, :8] = np.nan
    assert_allclose(chances, expected, **CLOSE)
    assert (result.classes[-1].name, result.classes[-1].pixels) == ("cloud", 16)
    assert "the offset -0.1 is still from MTD" in mapped(product, scale=2e-4)[1].warnings[0]
    with pytest.raises(InvalidInputError, match="also the scene"):
        mapped(product, probabilities=product / "MTD_MSIL2A.xml", overwrite=True)
    (product / "MTD_MSIL2A.xml").write_text("<cut")
    with pytest.raises(InvalidInputError, match=r"MTD_MSIL2A\.xml, is damaged"):
        mapped(product)


@pytest.mark.parametrize(
    ("sensor", "numbers", "others"),
    [
        ("S30", SENTINEL, ["B05", "B06", "B07", "B08"]),
        ("L30", ["B02", "B03", "B04", "B05", "B06", "B07"], ["B10", "B11"]),
    ],
)
def test_an_hls_granule(tmp_path, mapped, plain, sensor, numbers, others):
    pattern, flags = f"HLS.{sensor}.T31TEL.2021059T103021.v2.0.{{}}.tif", np.full((64, 64), 64 + 32, np.uint8)
    flags[0, :3] = 2, 8, 16
    write_bands(tmp_path, pattern, numbers, COUNTS.astype(np.int16), nodata=-9999, scales=[1e-4])
    write_bands(tmp_path, pattern, [*others, "SZA", "Fmask"], [OTHER] * (len(others) + 1) + [flags])
    expected = plain(dates="2021-02-28")
    expected[:, 0, :2] = np.nan
    assert_allclose(mapped(tmp_path, clouds=True)[0], expected, **CLOSE)


@pytest.mark.parametrize("level", [1, 2])
def test_a_landsat_bundle(tmp_path, mapped, plain, level):
    name = f"LC08_{'L2SP' if level == 2 else 'L1TP'}_197029_20200601_20200824_02_T1"
    pattern = f"{name}_{'SR_' * (level == 2)}B{{}}.TIF"
    values = COUNTS * 4 + 8000 if level == 2 else COUNTS * 2 + 4000  # at level 1, the sun is 30 degrees high
    write_bands(tmp_path / "bundle", pattern, range(1, 8), [OTHER, *values])

    def group(title, scale, offset):
        keys = (f"REFLECTANCE_MULT_BAND_{at} = {scale}\nREFLECTANCE_ADD_BAND_{at} = {offset}\n" for at in range(1, 8))
        return f"GROUP = {title}\n{''.join(keys)}END_GROUP = {title}\n"

    text = "DATE_ACQUIRED = 2020-06-01\nSUN_ELEVATION = 30.0\n"
    text += group("LEVEL2_SURFACE_REFLECTANCE_PARAMETERS", "2.5e-05", -0.2) * (level == 2)
    (tmp_path / "bundle" / f"{name}_MTL.txt").write_text(text + group("LEVEL1_RADIOMETRIC_RESCALING", "2.5E-05", -0.1))
    archive = shutil.make_archive(tmp_path / name, "tar", tmp_path / "bundle")
    assert_allclose(mapped(archive)[0], plain(dates="2020-06-01"), **CLOSE)


def test_a_vrt_takes_its_names_from_its_sources(tmp_path, mapped, plain):
    vrt = write_vrt(tmp_path / "stack.vrt", sorted(path.name for path in write_bands(tmp_path)))  # B8A is last
    assert_allclose(mapped(vrt)[0], plain(), **CLOSE)


def test_a_band_in_another_crs_is_warped(tmp_path, mapped, plain):
    write_bands(tmp_path)
    shifted = "+proj=tmerc +lon_0=3 +k=0.9996 +x_0=0 +datum=WGS84"
    write_raster(tmp_path / "B12.tif", COUNTS[5, ::2, ::2], 20, (0, 5000000), crs=shifted)
    assert_allclose(mapped(tmp_path)[0], plain(), **CLOSE)


def test_a_folder_may_hold_its_own_outputs_but_never_loses_a_band(tmp_path, prithvi):
    bands = write_bands(tmp_path)
    for _ in range(2):
        prithvi.segment(tmp_path, tmp_path / "flood_B02.tif", tile=64, use_tqdm=False)
    before = bands[0].read_bytes()
    for scene in (tmp_path, write_vrt(tmp_path / "stack.vrt", [path.name for path in bands])):
        with pytest.raises(InvalidInputError, match="also the scene"):
            prithvi.segment(scene, bands[0], overwrite=True)
    assert bands[0].read_bytes() == before


def test_a_box_in_degrees_or_metres(tmp_path, mapped):
    scene = [*write_bands(tmp_path / "bands")[:5], write_raster(tmp_path / "B12.tif", COUNTS[5, ::2, ::2], 20)]
    expected, _ = mapped(write_raster(tmp_path / "cut.tif", COUNTS[:, 11:51, 21:], corner=(500210, 4999890)))
    metres = [500215, 4999495, 501000, 4999885]
    for box in (metres, ",".join(map(str, rasterio.warp.transform_bounds("EPSG:32631", "EPSG:4326", *metres)))):
        assert_allclose(mapped(scene, bbox=box)[0], expected, **CLOSE)
    assert mapped(scene, bbox=[-180, -90, 180, 90])[0].shape == (2, 64, 64)
    with pytest.raises(InvalidInputError, match=r"outside the scene, which covers 3\.0000,45\.1477,3\.0081,45\.1535"):
        mapped(scene, bbox=[45, 2, 46, 4])


def test_a_box_across_the_antimeridian(tmp_path, mapped):
    scene = write_raster(tmp_path / "a.tif", COUNTS, 1000, (800000, 100000), crs="EPSG:32660")
    assert 22 <= mapped(scene, bbox=[179.9, 0, -179.9, 1])[0].shape[2] <= 24


def test_the_date_reaches_the_model(tmp_path, mapped, prithvi):
    tile = {"pixel_values": torch.from_numpy((COUNTS / 10000 - MEANS) / DEVIATIONS).float()}
    prompts = [{"multi_modal_data": own} for own in (tile | {"temporal_coords": torch.tensor([[2024.0, 61]])}, tile)]
    dated, undated = (own.outputs.data[0].softmax(0) for own in prithvi.encode(prompts, use_tqdm=False))
    assert (dated - undated).abs().max() > 0.01
    for name, tags, options, expected in (
        ("a.tif", {}, {"dates": ["2024-03-01"]}, dated),
        ("spain_20240301.tif", {}, {}, dated),
        ("saved_2025-01-01.tif", {"SENSING_TIME": "2024-03-01T10:30:21Z; 2024-03-01T10:31:00Z"}, {}, dated),
        ("Spain_7370579_S2Hand.tif", {"TIFFTAG_DATETIME": "2024:03:01 10:00:00"}, {}, undated),
    ):
        assert_allclose(
            mapped(write_raster(tmp_path / name, COUNTS, tags=tags, crs=None), **options)[0], expected, **CLOSE
        )


@pytest.mark.parametrize(
    ("name", "date"),
    [
        ("subsetted_512x512_HLS.S30.T10SEH.2018190.v1.4_merged.tif", "2018-07-09"),
        ("LC08_L2SP_204034_20200601_20200824_02_T1_SR_B2.TIF", "2020-06-01"),
        ("S2A_33UUP_20230105_0_L2A", "2023-01-05"),
        ("India_2018185_S2Hand.tif", "None"),
        ("chip_20231345.tif", "None"),
    ],
)
def test_dates_in_names(name, date):
    assert str(first_date([name])) == date


def test_bad_scenes_are_refused_with_the_names_found_and_wanted(tmp_path, prithvi):
    bands = write_bands(tmp_path / "in")
    away = write_raster(tmp_path / "away" / "B12.tif", COUNTS[5], corner=(500400, 5000000))
    twice = write_raster(tmp_path / "twice.tif", COUNTS[[0, 0, 1, 2, 3, 4, 5]], descriptions=["B2", *SENTINEL])
    red_edges = write_bands(tmp_path / "edges", "T31TEL_20230105T101401_B0{}.tif", range(2, 8))
    days = [write_raster(tmp_path / f"2024-03-0{day}.tif", COUNTS, descriptions=SENTINEL) for day in (1, 2)]
    nameless = write_bands(tmp_path / "nameless", names=["a", "c", "d", "e", "f", "h"])
    vrt = write_vrt(tmp_path / "flat.vrt", bands)
    vrt.write_text(vrt.read_text().replace("500000, 10", "500000, 0"))
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.zip").write_bytes(b"PK\3\4")
    before = set(tmp_path.rglob("*"))
    for scene, options, message in (
        (bands[:5], {}, r"lacks SWIR_2 \(B12\)\. It has B2, B3, B4, B8A, B11, and the model takes BLUE \(B2\), GREEN"),
        (red_edges, {}, r"lacks NIR_NARROW \(B8A\), SWIR_1 \(B11\), SWIR_2"),
        (twice, {}, "has B2 more than once. It has B2, B02, B03"),
        ([*bands[:5], away], {}, "B12 in B12.tif and B2 in B02.tif do not cover the same place"),
        (days, {}, r"has 2 dates \(2024-03-01, 2024-03-02\), and the model takes 1"),
        (bands, {"dates": "2024-03-01,2024-03-02"}, "dates has 2, and the scene has 1"),
        (bands, {"dates": "3/1/2024"}, "is not a date"),
        (bands, {"bands": "B2,B2,B4,B8A,B11,B12"}, "bands has B2 more than once"),
        (bands, {"bands": [0, 0, 1, 2, 3, 4]}, "bands has 0 more than once"),
        (bands, {"bands": "B2,B3"}, "bands has 2 names, and the model takes 6"),
        (bands, {"bands": "B2,1"}, "mixes names and positions"),
        (bands, {"bbox": [1, 2, 3]}, "four numbers"),
        (bands, {"bbox": [3.004, 45.1, 3.001, 45.2]}, "in the order west"),
        (bands, {"preview": tmp_path / "loop"}, "loop of links"),
        (nameless[0].parent, {}, "'a.tif', 'c.tif', .* do not tell their bands"),
        (tmp_path / "flat.vrt", {}, "pixels of no size"),
        (bands, {"clouds": True}, "no SCL, Fmask or QA_PIXEL"),
        (tmp_path / "empty", {}, "holds no GeoTIFF"),
        (tmp_path / "cut.zip", {}, "cannot be unpacked"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            prithvi.segment(scene, tmp_path / "mask.tif", **options)
    assert set(tmp_path.rglob("*")) == before
