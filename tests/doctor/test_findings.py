"""The probe's conclusions from facts that this machine cannot produce, and the launcher's tags."""

import ast
import json

import pytest

from hvdbook.doctor import examination, preflight, standalone
from hvdbook.doctor.in_env import data
from hvdbook.doctor.in_env.main import diagnose
from hvdbook.doctor.in_env.versions import release
from hvdbook.doctor.report import as_json, finished
from hvdbook.findings import Finding
from tests.support.jobs import ROOT, SAMPLE, write

NCCL = ["MPI", "CUDA", "NCCL"]


def cluster(**odd):
    """Two sound hosts with two GPUs and 16 cores each. The last rank gets the odd facts."""
    ranks = [
        {
            "host": "ab"[rank // 2],
            "rank": rank,
            "gpu": f"gpu{rank}",
            "gpu_trouble": "",
            "on_one_core": False,
            "threads": 8,
            "threads_set": True,
            "usable_cores": list(range(16)),
            "host_cores": 16,
            "started": 4,
            "versions": {"python": "3.11.7", "pytorch": "2.14.1", "horovod": "0.28.1"},
            "built_with": NCCL,
            "build": "cookbook",
            "waited_seconds": 12 + rank,
            "work_per_second": 5000 + 1000 * rank,
            "data": {"error": None, "seconds": 2, "mb_per_second": 100 + 20 * rank},
        }
        for rank in range(4)
    ]
    return [*ranks[:3], ranks[3] | odd]


def read(speed, seconds):
    return {"error": None, "seconds": seconds, "mb_per_second": speed}


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ({}, None),
        ({"gpu": "gpu2"}, "error shared-gpu One GPU is shared by ranks 2, 3 on b."),
        ({"gpu": "gpu0"}, None),  # on another host
        ({"gpu": None, "gpu_trouble": "why"}, "error no-gpu There is no GPU for rank 3 on b: why."),
        ({"build": "stock"}, "error versions-differ Horovod's build is cookbook for"),
        ({"built_with": ["MPI", "CUDA"]}, "warning no-nccl There is a GPU for rank 3 on b, but"),
        ({"threads": 9}, "warning too-many-threads On b the ranks run 17 threads on 16 core(s)."),
        ({"on_one_core": True}, "warning bound Only one core is available to rank 3 on b"),
        ({"waited_seconds": 0}, "warning straggler The first rank waited 14 s for rank 3 on b"),
        ({"data": read(20, 3)}, "warning straggler The read speed is 20.0 MB/s for rank 3 on b"),
        ({"data": read(20, 0.01)}, None),
    ],
)
def test_one_odd_fact_gives_its_finding_and_no_other(odd, expected):
    found = [f"{each.level} {each.name} {each.cause}" for each in diagnose(cluster(**odd))]
    assert [text[: len(expected or "")] for text in found] == [expected] * bool(expected)


def test_a_lone_process_is_alone_only_if_more_were_started():
    assert [found.name for found in diagnose(cluster()[:1])] == ["alone"]
    assert diagnose([cluster()[0] | {"started": 1}]) == []


@pytest.mark.parametrize(
    ("built_with", "trouble", "names"), [(NCCL, "why", ["no-gpu"]), (NCCL, "", []), ([], "why", [])]
)
def test_no_gpu_at_all_is_an_error_only_where_one_was_meant(built_with, trouble, names):
    odd = {"gpu": None, "gpu_trouble": trouble, "built_with": built_with}
    assert [found.name for found in diagnose([r | odd for r in cluster()])] == names


def test_the_fix_lists_the_interfaces_so_that_each_host_takes_its_own():
    survey = preflight.Survey(
        [], {"a": "eth0", "b": "ens5"}, {"a": {"eth0"}, "b": {"eth0", "ens5"}}
    )
    assert survey.unequal_interfaces()[0].fix.endswith(" ens5,eth0")


def test_a_finding_has_the_documented_json_keys():
    found = Finding("error", "ssh", "why", "how")
    (printed,) = json.loads(as_json(finished({"findings": [found]})))["findings"]
    assert printed == {"level": "error", "name": "ssh", "cause": "why", "cure": "how"}
    assert Finding.from_json(printed) == found


def test_a_packagers_suffix_is_no_other_version():
    assert release("2.1.0.post102") == release("2.1.0+cu121") != release("2.1.2")


def test_reading_counts_what_is_there_and_stops_at_its_limit(tmp_path, monkeypatch):
    assert data.measure_reading(SAMPLE)["bytes"] == sum(p.stat().st_size for p in SAMPLE.iterdir())
    write(tmp_path / ".DS_Store", "no data")
    assert "contains no data" in data.measure_reading(tmp_path)["error"]
    assert "No such file" in data.measure_reading(tmp_path / "none")["error"]
    (tmp_path / "linked").symlink_to(SAMPLE)
    monkeypatch.setattr(data, "READ_BYTES", 1000)
    assert 1000 < data.measure_reading(tmp_path)["bytes"] < 900_000


@pytest.mark.parametrize(
    "output",
    [
        "[0]<stdout>:{a}{b}\n[1]<stderr>:noise\n",
        "[1,0]<stdout>:{a}[1,1]<stderr>:noise\n[1,1]<stdout>:x\n[1,0]<stdout>:{b}\n",
        "[0] {a}{b}\n",
    ],
)
def test_a_report_is_found_among_any_launchers_tags(output):
    text = json.dumps(report := finished({"findings": []}))
    assert list(examination.reports_in(output.format(a=text[:20], b=text[20:]))) == [report]


def test_the_probes_parts_define_no_name_twice():
    """In the single file they share one namespace, where the later would win in silence."""
    names = []
    for node in ast.parse(standalone.probe_source()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign):
            names += [ast.unparse(target) for target in node.targets]
    assert "diagnose" in names and sorted(names) == sorted(set(names))


def test_the_probe_is_python_3_9_and_every_finding_is_documented():
    probe = standalone.probe_source()
    ast.parse(probe, feature_version=(3, 9))
    names = set()
    for source in (probe, (ROOT / "hvdbook/doctor/preflight.py").read_text()):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding":
                names.add(node.args[1].value)
    page = (ROOT / "docs/how-to/doctor.md").read_text()
    assert len(names) > 12 and [name for name in names if f"| `{name}` |" not in page] == []
