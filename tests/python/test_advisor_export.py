"""Reading Nsight Compute's CSV in the forms that people have it."""

import csv
import io
import itertools
import re
import tracemalloc

import pytest
from profiles import CATALOG, launches_in, text_of

from latentia.advisor import AdvisorError, findings
from latentia.advisor.export import read_launches
from latentia.advisor.findings import gather_kernels

RAW, DETAILS = text_of("raw_with_log"), text_of("details_base_units")


def values_in(text):
    return [launch.values for launch in launches_in(text)]


def rewritten(text, change=lambda cell: cell, **dialect):
    """Changes each number, and writes the table as a spreadsheet would."""
    output = io.StringIO()
    rows = csv.reader(line for line in text.splitlines() if line.startswith('"'))
    csv.writer(output, **dialect).writerows([change(c) if re.fullmatch(r"[\d,.]+", c) else c for c in r] for r in rows)
    return output.getvalue()


def test_a_live_run_with_log_lines_and_thousands_separators():
    main, merge, copy = launches_in(RAW)
    assert ("hopper_mla" in main.kernel, "merge_splits" in merge.kernel, copy.id) == (True, True, "2")
    assert (main.grid, main.block) == ("(1, 132, 1)", "(384, 1, 1)")
    assert main.values.keys() == CATALOG.metrics.keys()
    assert (main.values["active_cycles"], main.values["shared_passes"]) == (33398.95, 913730)
    assert main.values["duration"] == pytest.approx(22.6e-6, rel=0.01)


@pytest.mark.parametrize(
    ("name", "least_metrics"),
    [
        ("raw_scaled", 39),
        ("details", 19),
        ("details_base_units", 19),
        ("details_all", 34),
        ("details_names", 38),
        ("summary", 19),
    ],
)
def test_every_page_of_one_report_gives_the_same_numbers(name, least_metrics):
    exact = {launch.grid: launch.values for launch in launches_in(RAW)}
    launches = launches_in(text_of(name))
    assert launches
    for launch in launches:
        assert len(launch.values) >= least_metrics
        expected = {metric: exact[launch.grid][metric] for metric in launch.values}
        assert launch.values == pytest.approx(expected, rel=0.005, abs=0.005)
        assert launch.values["duration"] == pytest.approx(expected["duration"], rel=0.005)


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "the program's output": lambda text: 'step 1, "loss\n\n1,2,3\n' + text + 'done, "ok\n',
    "no quotes": rewritten,
    "no separators": lambda text: rewritten(text, lambda cell: cell.replace(",", "")),
    "tabs": lambda text: rewritten(text, delimiter="\t"),
    "german": lambda text: rewritten(text, lambda cell: cell.translate(str.maketrans(",.", ".,")), delimiter=";"),
    "french": lambda text: rewritten(text, lambda cell: cell.translate(str.maketrans(",.", "\u202f,"))),
    "empty rows": lambda text: text + "," * 80 + "\n",
    "instances": lambda text: text.replace('"132"', '"132 (' + "1; " * 50000 + '1)"', 1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("text", [RAW, DETAILS], ids=["raw", "details"])
def test_a_file_as_people_save_it_gives_the_same_numbers(text, form):
    assert values_in(FORMS[form](text)) == values_in(text)


def test_the_long_unit_names_of_older_versions():
    older = text_of("raw_scaled").replace('"us"', '"usecond"').replace('byte/s"', 'byte/second"')
    assert values_in(older) == values_in(text_of("raw_scaled"))


def test_exports_that_were_joined_are_all_read():
    assert values_in(RAW + "\ufeff" + DETAILS + RAW) == values_in(RAW) + values_in(DETAILS) + values_in(RAW)


def test_a_raw_page_with_one_metric():
    text = '"ID","Kernel Name","Grid Size","gpu__time_duration.sum"\n"","","","ms"\n"0","k","(9, 1, 1)","1.5"\n'
    assert values_in(text) == [{"duration": 1.5e-3}]


def test_a_metric_that_was_not_collected_is_absent():
    [launch] = launches_in(text_of("launch_only"))
    assert launch.values["duration"] == pytest.approx(2528e-9)
    assert "peer_sectors" not in launch.values  # which is there as n/a


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no table"),
        ("NVR\0\0\1", "ncu --import"),
        (RAW.encode("utf-16").decode(errors="replace"), "save the file as UTF-8"),
        ("==ERROR== ERR_NVGPUCTRPERM - no permission\n", "ERR_NVGPUCTRPERM"),
        ("    Metric Name    Metric Unit Metric Value\n", "--csv"),
        ('"Kernel Name","k",\n"Address","Source"\n', "source page"),
        (RAW[:-300], "cut short"),
        (DETAILS.rstrip()[:-6], "cut short"),
        (re.sub(r'\n"",.*', "", RAW), "has no unit"),
        (DETAILS.replace('"ns"', '"parsec"').replace("Duration", "gpu__time_duration.sum"), 'unexpected unit "parsec"'),
        (RAW.replace("33,398.95", "33,39,8"), "not a number"),
        (DETAILS.replace("Metric Value", "Value"), 'line 1: the header has no "Metric Value"'),
    ],
    ids=lambda value: value[:20],
)
def test_an_unusable_file_gets_its_cause(text, message):
    with pytest.raises(AdvisorError, match=re.escape(message)):
        launches_in(text)


def test_a_kernel_is_its_slowest_launch_and_the_time_of_all():
    launches = launches_in(RAW) + launches_in(RAW)[1:2] * 99
    launches[1].values["duration"] = 9e-6
    merge, copy, _ = gather_kernels(launches)
    assert (merge.launches, merge.slowest, copy.launches) == (100, launches[1], 1)
    assert merge.seconds == pytest.approx(9e-6 + 99 * launches[-1].values["duration"])


def test_memory_does_not_grow_with_the_file(monkeypatch):
    monkeypatch.setattr(findings, "MOST_KERNELS", 20)
    header, units, main, merge, _ = (line for line in RAW.splitlines(keepends=True) if line.startswith('"'))

    def peak(kernels):
        rows = (merge.replace("merge_splits", f"kernel{number}") for number in range(kernels))
        tracemalloc.start()
        found = gather_kernels(read_launches(itertools.chain([header, units, main], rows), CATALOG.metrics))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert "hopper_mla" in found[0].slowest.kernel
        return size

    assert peak(400) < 1.5 * peak(50)


@pytest.mark.parametrize(("written", "count"), [("7.0", 7), ("7,00", 7), ("1,000", 1000), ("1.000,0", 1000)])
def test_count_of_launches_as_a_spreadsheet_writes_it(written, count):
    text = text_of("summary").replace('"9.0","1",', f'"9.0","{written}",')
    assert {launch.count for launch in launches_in(text)} == {count}
