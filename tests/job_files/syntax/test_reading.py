import json

import pytest

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.cluster import total_gpus
from dsbatch.job_files.deepspeed.checking import check
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.syntax.reading import read_document
from tests.oracle import deepspeed_sizes, triple

DATA = {
    "train_batch_size": 64,
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"reduce_bucket_size": 500_000_000},
}
CLEAN = json.dumps(DATA, indent=2).replace("500000000", "5e8")
YAML = (
    "train_batch_size: 64\ntrain_micro_batch_size_per_gpu: 4\nzero_optimization:\n  reduce_bucket_size: 5e8\n"
)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("4,", '4, // größer\n/* "train_batch_size": 1 */ # more').encode(),
        CLEAN.replace("5e8", "5e8,").encode(),
        CLEAN.replace('"', "'").encode(),
        CLEAN.replace('"', "").replace(",", "")[1:-1].encode(),
        *(CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        f"// größer\n{CLEAN}".encode("cp1252"),
    ],
    ids=range(12),
)
def test_any_saved_form_reads_alike_and_is_an_error_just_where_deepspeed_refuses_it(write, content):
    file = str(write(content))
    document = read_document(file)
    assert (document.data, document.to_bytes()) == (DATA, content)
    result = check(document, Layout(2))
    assert triple(result.sizes) == (64, 4, 8)
    assert [error.fix for error in result.errors] == (
        [] if deepspeed_sizes(file, 2) else ["Save it as UTF-8."]
    )


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        "\ufeff---\n" + YAML.replace("\n", "  # why\r\n"),
        CLEAN,
        CLEAN.replace("  ", "\t"),
        "<<: {train_batch_size: 1, train_micro_batch_size_per_gpu: 4}\n" + YAML.replace("train_micro", "#"),
        "deepspeed_config:\n" + "".join(f"  {line}\n" for line in YAML.splitlines()),
    ],
    ids=range(6),
)
def test_yaml_reads_like_json(write, text):
    result = check(read_document(str(write(text, "ds.yaml"))), Layout(2))
    assert (result.document.data, triple(result.sizes), result.errors) == (DATA, (64, 4, 8), [])


def test_accelerates_own_keys_are_checked_on_their_lines(write):
    text = "num_processes: 4\ndeepspeed_config:\n  gradient_accumulation_steps: 2\n"
    text += "  zero_stage: 3\n  offload_param_device: none\n"
    document = read_document(str(write(text, "accelerate.yaml")))
    assert not check(document, Layout(None)).errors
    result = check(document, Layout(None, pp=2))
    assert [(result.document.line(error.path), error.cause[:12]) for error in result.errors] == [
        (4, "ZeRO stage 3")
    ]


def test_a_trainers_file_must_be_strict_json(write):
    result = check(read_document(str(write('{\n"train_batch_size": "auto", // mine\n}'))), Layout(2))
    assert [finding.level for finding in result.findings if "strict JSON" in finding.cause] == ["warning"]


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", " " * 2**20 + "{}", "over 1 MiB"),
        ("a.json", '{"a":' * 5000, "more than 32 deep"),
        ("a.json", '{"a":' + "[" * 500_000, "more than 32 deep"),
        ("a.json", '{"a":[' + "1," * 50_000 + "]}", "more than 10,000 values"),
        ("a.yaml", "a: " + "[" * 500_000, "more than 32 deep"),
        ("a.yaml", LAUGHS, "more than 10,000 values"),
        ("a.yaml", "a: &a [*a]", "more than 32 deep"),
        ("a.yaml", "a: 1\n b: 2", r"a.yaml:2: This is not YAML"),
        ("a.json", '{\n"a": 1,\n"b" 2}', "a.json:3: Expecting ':'"),
        ("a.json", '{"a": 1', "ends too early"),
        ("a.json", '{"a": 1 /* ', "inside a comment"),
        ("a.json", '{"a": 1e999}', "too large"),
        ("a.json", "```json\n{}\n```", "Markdown code fence"),
        ("a.json", "[1]", "not a config"),
        ("a.json", b"PK\x03\x04\0\0", "not a text file"),
    ],
    ids=range(15),
)
def test_what_cannot_be_read_gets_its_cause(write, name, content, message):
    with pytest.raises(UnreadableError, match=message):
        read_document(str(write(content, name)))


def test_yaml_tags_build_nothing(write, tmp_path):
    file = write(f"a: !!python/object/apply:os.mkdir [{tmp_path}/ran]", "a.yaml")
    assert read_document(str(file)).data == {"a": [f"{tmp_path}/ran"]}
    assert not (tmp_path / "ran").exists()


def test_gpus_by_nodes_and_hostfile(write):
    from deepspeed.launcher.runner import fetch_hostfile

    hosts = str(write("# ours\r\na slots=4\r\n\r\n  b\tslots=2 # old\r\nc slots=8", "hosts"))
    assert total_gpus(None, None, None, hosts) == sum(fetch_hostfile(hosts).values()) == 14
    assert total_gpus(None, 2, None, hosts) == 6
    assert total_gpus(None, 3, 8, None) == 24
    assert total_gpus(16, 2, None, None) == 16
    for arguments in [
        (16, None, None, hosts),
        (None, 4, None, hosts),
        (8, 3, None, None),
        (8, 2, 8, None),
        (None, 2, None, None),
    ]:
        with pytest.raises(DsbatchError):
            total_gpus(*arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [("a slots=1\nb 4", "hosts:2"), ("a slots=1\na slots=1", "twice"), ("# none", "no host")],
)
def test_a_hostfile_that_deepspeed_refuses(write, text, message):
    with pytest.raises(UnreadableError, match=message):
        total_gpus(None, None, None, str(write(text, "hosts")))
