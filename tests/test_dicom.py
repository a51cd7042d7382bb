"""DICOM files, against pydicom's own rendering and against values worked out by hand."""

import io
import json
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.sources.decoding import decoding_bytes, open_header, read_picture
from eclad_rapids.sources.masks import match_masks
from tests.conftest import skip_or_fail
from tests.helpers import assert_same_result, page_data

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
PATIENT = {"PatientName": "Secret^Name", "PatientID": "SECRET-4711", "InstitutionName": "Secret"}
RAMP = np.arange(0, 4096, 256, dtype=np.uint16).reshape(4, 4)


def write_scan(path, pixels=RAMP, photometric="MONOCHROME2", bits=12, **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    dataset.set_pixel_data(pixels, photometric, bits, generate_instance_uid=False)
    dataset.update(PATIENT | fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def levels(path, window=None):
    return np.asarray(read_picture(path, window)).astype(float)


@pytest.mark.parametrize(
    "name",
    [
        *("CT_small", "MR_small", "MR_small_bigendian", "MR_small_implicit", "MR_small_RLE"),
        *("MR_small_jp2klossless", "MR_small_jpeg_ls_lossless", "JPGExtended", "693_J2KI"),
        *("image_dfl", "examples_overlay", "examples_palette", "SC_rgb_jpeg_gdcm"),
        *("SC_rgb_rle_16bit", "SC_ybr_full_422_uncompressed"),
    ],
)
def test_a_sample_looks_as_pydicom_renders_it(name):
    dataset = pydicom.dcmread(path := SAMPLES / f"{name}.dcm")
    theirs = dataset.pixel_array
    if dataset.PhotometricInterpretation == "MONOCHROME2":
        theirs = apply_voi_lut(apply_modality_lut(theirs, dataset), dataset)
    elif dataset.PhotometricInterpretation == "PALETTE COLOR":
        theirs = apply_color_lut(theirs, dataset)
    ours, theirs = levels(path).ravel(), theirs.ravel().astype(float)
    line = np.polyfit(theirs, ours, 1)  # pydicom leaves the scale to the viewer.
    assert line[0] > 0 and np.ptp(ours) > 150
    assert abs(np.polyval(line, theirs) - ours).max() < 1


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize("given", [None, (1000, 3000)])
def test_values_are_rescaled_windowed_and_inverted(tmp_path, photometric, given):
    fields = {
        "RescaleSlope": 2,
        "RescaleIntercept": -1000,
        "WindowCenter": 500,
        "WindowWidth": 2000,
    }
    path = write_scan(tmp_path / "a.dcm", photometric=photometric, **fields)
    low, high = given or (-500, 1500)
    expected = 255 * ((2.0 * RAMP - 1000 - low) / (high - low)).clip(0, 1)
    expected = 255 - expected if photometric == "MONOCHROME1" else expected
    np.testing.assert_allclose(levels(path, given), expected, atol=0.7)


@pytest.mark.filterwarnings("ignore:Invalid value for VR CS")
@pytest.mark.parametrize("spelled", [str, " {}".format, str.lower], ids=["plain", "space", "lower"])
def test_a_choice_may_be_spelled_loosely(tmp_path, spelled):
    choices = {"VOILUTFunction": spelled("SIGMOID"), "PresentationLUTShape": spelled("INVERSE")}
    found = levels(write_scan(tmp_path / "a.dcm", WindowCenter=2000, WindowWidth=1000, **choices))
    np.testing.assert_allclose(found, 255 / (1 + np.exp((RAMP - 2000.0) / 250)), atol=0.6)


def test_a_table_or_an_enhanced_file_can_hold_the_window(tmp_path):
    table, window, group = (pydicom.Dataset() for _ in range(3))
    table.LUTDescriptor = [1024, 0, 16]
    table.add_new("LUTData", "US", list(range(0, 65536, 64)))
    window.WindowCenter, window.WindowWidth = 512, 1024
    group.FrameVOILUTSequence = [window]
    for fields in ({"VOILUTSequence": [table]}, {"SharedFunctionalGroupsSequence": [group]}):
        found = levels(write_scan(tmp_path / "a.dcm", **fields))
        np.testing.assert_allclose(found, (RAMP / 1024 * 255).clip(0, 255), atol=0.7)


def test_padding_and_empty_fields_do_not_spoil_the_picture(tmp_path):
    padded = RAMP + 60000
    padded[0, 0] = 0
    empty = dict.fromkeys(["RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth"])
    found = levels(write_scan(tmp_path / "a.dcm", padded, bits=16, PixelPaddingValue=0, **empty))
    np.testing.assert_allclose(found.ravel(), [0, *np.linspace(0, 255, 15)], atol=0.51)
    with pytest.raises(InputError, match="width of 0; give --intensity-range"):
        levels(write_scan(tmp_path / "a.dcm", WindowCenter=1, WindowWidth=0))


def test_an_identifier_keeps_its_last_number_for_its_mask(tmp_path):
    names = ["1.2.840.17", "1.2.840.18"]
    for name in names:
        Image.new("L", (4, 4)).save(tmp_path / f"{name}.png")
    assert match_masks(tmp_path, names, "aa", (), ()) == [f"{name}.png" for name in names]


def test_a_file_with_no_preamble_is_read(tmp_path):
    dataset = pydicom.dcmread(path := write_scan(tmp_path / "a.dcm"))
    dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
    dataset.save_as(tmp_path / "old", implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(levels(tmp_path / "old"), levels(path))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("SC_rgb_rle_2frame", "several pages or frames"),
        ("rtplan", "no pixels"),
        ("MR_truncated", "less than expected"),
    ],
)
def test_what_is_no_single_picture_is_refused_by_name(name, cause):
    with pytest.raises(InputError, match=f"{name}.dcm: .*{cause}"):
        read_picture(SAMPLES / f"{name}.dcm")


@pytest.fixture
def scans(tmp_path, patches):
    """The patches in grey, as PNG files and as DICOM files with all kinds of name."""
    for number, path in enumerate(sorted(patches.rglob("*.png"))):
        grey = Image.open(path).convert("L")
        (tmp_path / "png" / path.parent.name).mkdir(parents=True, exist_ok=True)
        grey.save(tmp_path / "png" / path.parent.name / path.name)
        name = path.stem + (".dcm", "", ".840.1", ".IMA")[number % 4]
        stored = 255 - np.asarray(grey).astype(np.uint16)
        fields = {"photometric": "MONOCHROME1", "WindowCenter": 128, "WindowWidth": 256}
        write_scan(tmp_path / "dicom" / path.parent.name / name, stored, **fields)
    (tmp_path / "dicom" / "red" / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    return tmp_path / "dicom"


def test_scans_give_the_result_of_the_same_pictures_and_no_patient_field(extract, scans):
    run = extract(data=scans)
    assert_same_result(run, extract(data=scans.with_name("png")), agreement=1, gap=1e-6)
    report = eclad.write_report(run)
    assert len(page_data(report)["cases"]) == 12
    texts = [report.read_text(), json.dumps(run.attributes)]
    texts += [str(run.read(name).tolist()) for name in run.attributes["arrays"] if "name" in name]
    assert not any("secret^" in text.lower() or "SECRET-" in text for text in texts)


def test_without_pydicom_a_scan_with_no_suffix_is_not_skipped(extract, scans, monkeypatch):
    monkeypatch.setattr("eclad_rapids.sources.dicom.find_spec", lambda _name: None)
    with pytest.raises(InputError, match=r"001: it is DICOM, which needs .*\[dicom\]"):
        extract(data=scans, pattern="001*")


def lookup_table(entries, bits, kind="US", first=0):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    table.add_new("LUTData", kind, entries.tolist() if kind == "US" else entries.tobytes())
    return [table]


def rising(bits, count=4096, dtype="<u2"):
    return np.linspace(0, 2**bits - 1, count).round().astype(dtype)


def palette(entries):
    fields = {"photometric": "PALETTE COLOR", "bits": 16}
    for colour in ("Red", "Green", "Blue"):
        fields[f"{colour}PaletteColorLookupTableDescriptor"] = [len(entries), 0, 8]
        fields[f"{colour}PaletteColorLookupTableData"] = entries.tobytes()
    return fields


WHOLE = {"WindowCenter": 2048, "WindowWidth": 4096}


@pytest.mark.parametrize(
    ("fields", "is_inverse"),
    [
        ({"VOILUTSequence": lookup_table(rising(8), 8)}, False),
        ({"VOILUTSequence": lookup_table(rising(8, dtype="u1"), 8, "OW")}, False),
        ({"VOILUTSequence": lookup_table(rising(12), 12, "OW")}, False),
        ({"ModalityLUTSequence": lookup_table(rising(12)[::-1], 12, "OW")} | WHOLE, True),
        ({"PresentationLUTShape": "INVERSE"} | WHOLE, True),
        ({"PresentationLUTShape": "INVERSE", "photometric": "MONOCHROME1"} | WHOLE, True),
        (palette(rising(8, dtype="u1")), False),
        (palette(rising(8)), False),
    ],
)
def test_tables_of_any_depth_and_the_presentation_shape(tmp_path, fields, is_inverse):
    found = np.atleast_3d(levels(write_scan(tmp_path / "a.dcm", **fields)))[..., 0]
    np.testing.assert_allclose(255 - found if is_inverse else found, RAMP / 4095 * 255, atol=1)


def test_a_range_of_padding_may_be_saved_without_its_sign(tmp_path):
    values = RAMP.astype(np.int16)
    values[0, :2] = -2000, -1990
    dataset = pydicom.dcmread(path := write_scan(tmp_path / "a.dcm", values, bits=16))
    dataset.add_new("PixelPaddingValue", "US", 2**16 - 2000)
    dataset.add_new("PixelPaddingRangeLimit", "SS", -1950)
    dataset.save_as(path)
    np.testing.assert_allclose(levels(path).ravel(), [0, 0, *np.linspace(0, 255, 14)], atol=0.51)


@pytest.mark.parametrize("window", [{}, {"WindowCenter": 0.5, "WindowWidth": 1}])
def test_floats_may_have_a_window_and_nans(tmp_path, window):
    values = np.append(np.nan, np.linspace(0, 1, 15)).astype(np.float32)
    dataset = pydicom.dcmread(path := write_scan(tmp_path / "a.dcm", **window))
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.BitsAllocated, dataset.FloatPixelData = 32, values.tobytes()
    dataset.save_as(path)
    np.testing.assert_allclose(levels(path).ravel(), 255 * np.nan_to_num(values), atol=0.51)


def test_decoding_takes_no_more_memory_than_is_set_aside(tmp_path):
    path = write_scan(
        tmp_path / "a.dcm", np.tile(RAMP, (500, 500)), RescaleSlope=2, RescaleIntercept=0
    )
    tracemalloc.start()
    read_picture(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= decoding_bytes(open_header(io.BytesIO(path.read_bytes())))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dcmtk_shows_pydicoms_samples_alike(request, tmp_path):
    if shutil.which("dcmj2pnm") is None:
        skip_or_fail(request.config, "dcmtk", "needs DCMTK's dcmj2pnm on the PATH")
    gaps, out = {}, tmp_path / "theirs.png"
    for path in sorted(SAMPLES.glob("*.dcm")):
        try:
            ours = levels(path)
        except InputError:
            continue
        has_window = "WindowCenter" in pydicom.dcmread(path, force=True)
        window = ["--use-window", "1"] if has_window else ["--min-max-window"]
        command = ["dcmj2pnm", "--write-png", "--no-overlays", *window, path, out]
        if subprocess.run(command, capture_output=True, check=False).returncode == 0:
            gaps[path.name] = abs(np.asarray(Image.open(out)) - ours).mean()
    # The two read 32 bits in big-endian order differently. Its little-endian twin decides.
    twins = (levels(SAMPLES / f"rtdose{kind}_1frame.dcm") for kind in ("_expb", ""))
    gaps["rtdose_expb_1frame.dcm"] = abs(np.subtract(*twins)).mean()
    assert len(gaps) >= 25 and {name: gap for name, gap in gaps.items() if gap > 1} == {}
