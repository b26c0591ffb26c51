"""`flatshard plan` against real runs and published ones, and what `train` makes of it."""

import itertools
import json
import os
import re
import runpy
import statistics

import pytest
from support import (
    PROGRAM,
    ROOT,
    STANDIN,
    Job,
    command,
    needs_standins,
    read_metrics,
    refusal,
    run,
    succeed,
    write_tokens,
)

LLAMA = {"model": "llama3-8b", "hardware": "h100", "dtype": "bf16", "seq_len": 8192}


def plan_command(ranks=1, **options):
    return command("plan", "--ranks", ranks, **{"model": "tiny", "hardware": "cpu"} | options)


def plan(**options):
    return json.loads(succeed(plan_command(json=True, **options)).stdout)


# Each option that can change the memory, on each number of ranks but with different company.
SETTINGS = [
    (1, {}, {}),
    (1, {"tie_word_embeddings": True}, {"dtype": "bf16", "reproducible": True, "recompute": 1}),
    (2, {"model_type": "qwen2"}, {"zero": 2, "micro_batch": 1, "save_every": 1, "stress": 1}),
    (3, {"tie_word_embeddings": True}, {"dtype": "bf16", "recompute": "all", "global_batch": 16}),
    (4, {"model_type": "qwen3", "head_dim": 8}, {"dtype": "bf16", "zero": 2, "micro_batch": 2}),
    (3, {"model_type": "qwen2"}, {"optimizer": "muon"}),
    (5, {}, {"reproducible": True, "recompute": "auto", "tensorboard": True}),
    (4, {}, {"replicas": 2, "zero": 1, "reduce_dtype": "bf16", "micro_batch": 1}),
    (3, {"tie_word_embeddings": True}, {"replicas": 3, "dtype": "bf16"}),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_standins)])
@pytest.mark.parametrize(("ranks", "config", "options"), SETTINGS)
def test_the_planned_peak_is_the_real_one(tmp_path, device, ranks, config, options):
    job = Job(tmp_path, **config)
    options = {"steps": 2, "seq_len": 5, "global_batch": 6, "device": device} | options
    if device == "cuda" and ranks == 4:
        options |= {"steps": 3, "cuda_graph": True, "register_buffers": True}
    program, hardware = (STANDIN, "h100") if device == "cuda" else (PROGRAM, "cpu")
    planned = plan(model=job.model, ranks=ranks, hardware=hardware, **options)
    out = job.train(ranks=ranks, program=program, **options)
    assert {line["peak_bytes"] for line in read_metrics(out)} == {planned["peak_bytes"]}
    assert sum(planned["memory"].values()) == planned["peak_bytes"]
    assert planned["fits"]


def test_the_figures_follow_from_the_step():
    found = plan(ranks=64, global_batch=128, tokens="1.5T", **LLAMA)
    assert found["parameters"] == 8_030_261_248
    assert found["tokens_per_s"] == pytest.approx(128 * 8192 / found["step_ms"] * 1000)
    assert found["days"] == pytest.approx(1.5e12 / found["tokens_per_s"] / 86400, rel=1e-5)
    assert found["gpu_hours"] == pytest.approx(found["days"] * 24 * 64)
    flops = 6 * (found["parameters"] - 128256 * 4096) + 6 * 32 * 4096 * 8192
    assert found["mfu"] == pytest.approx(found["tokens_per_s"] * flops / 64 / 990e12, rel=1e-3)
    assert found["total_bytes"] == found["peak_bytes"] + found["allowance_bytes"]
    assert found["bound"] == "compute"
    short = plan(ranks=64, global_batch=64, **LLAMA | {"seq_len": 256})
    assert short["bound"] == "network"
    assert short["exposed_comm_ms"] > short["compute_ms"]


def test_replicas_whose_gathers_stay_in_a_node_are_bound_by_its_links():
    options = LLAMA | {"seq_len": 64, "micro_batch": 1, "global_batch": 1024}
    assert plan(ranks=64, replicas=8, **options)["bound"] == "node links"


def test_the_allowance_has_the_scores_of_a_reproducible_backward():
    plain, same = (plan(ranks=8, global_batch=8, reproducible=on, **LLAMA) for on in (None, True))
    assert same["allowance_bytes"] - plain["allowance_bytes"] == 2 * 32 * 8192**2 + (64 << 20)


def test_the_suggested_setting_is_the_nearest_that_fits():
    options = LLAMA | {"model": "llama3-70b", "ranks": 4096, "global_batch": 4096}
    text = succeed(plan_command(**options)).stdout
    assert "DOES NOT FIT" in text
    layers = int(re.search(r"It fits with --recompute (\d+)\n", text)[1])
    assert plan(recompute="auto", **options)["recompute"] == layers
    assert [plan(recompute=n, **options)["fits"] for n in (layers - 1, layers)] == [False, True]


def test_only_on_the_cpu_does_a_checkpoints_copy_count():
    for hardware, copies in (("cpu", 1), ("h100", 0)):
        plain, saving = (plan(model="llama3.2-1b", hardware=hardware, save_every=n) for n in (0, 5))
        added = saving["total_bytes"] - plain["total_bytes"]
        assert added == pytest.approx(copies * 12 * plain["parameters"], rel=1e-3)


def test_a_search_prints_a_command_that_runs(tmp_path):
    job = Job(tmp_path)
    out = tmp_path / "it's $(touch x) `touch x`;\n\x1b[2J é"
    data = job.data.rename(tmp_path / "a 'b' $HOME\\.bin")
    found = plan(model=job.model, data=data, out=out, steps=2, seq_len=8, device="cpu", search=True)
    times = [setting["step_ms"] for setting in found["ranking"]]
    assert times == sorted(times)
    assert times[0] == found["step_ms"]
    assert {setting["micro_batch"] for setting in found["ranking"]} == {1, 2, 4, 8, 16}
    assert found["command"].isprintable()
    line = found["command"].removeprefix("mpirun -np 1 flatshard")
    succeed(["bash", "-c", '"$0"' + line, PROGRAM], cwd=tmp_path)
    assert read_metrics(out)[-1]["peak_bytes"] == found["peak_bytes"]
    assert not (tmp_path / "x").exists()


def test_a_search_keeps_what_is_given_and_ranks_only_what_fits():
    free, held = (
        plan(ranks=8, global_batch=32, search=True, **LLAMA | given)["ranking"]
        for given in ({}, {"zero": 3, "recompute": 0})
    )
    assert {setting["zero"] for setting in free} == {1, 2, 3}
    assert any(setting["recompute"] > 0 for setting in free)
    assert all(setting["fits"] for setting in free)
    assert [(one["zero"], one["micro_batch"], one["recompute"]) for one in held] == [(3, 1, 0)]


def test_the_trace_shows_the_predicted_step(tmp_path):
    found = plan(ranks=64, global_batch=64, trace=tmp_path / "step.json", **LLAMA)
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]

    def milliseconds(*categories):
        return sum(span["dur"] for span in spans if span["cat"] in categories) / 1000

    assert milliseconds("step") == pytest.approx(found["step_ms"], abs=0.01)
    assert milliseconds("wait", "all-reduce") == pytest.approx(found["exposed_comm_ms"], abs=0.1)
    assert sum(span["cat"] == "reduce-scatter" for span in spans) == 34
    assert milliseconds("backward") > milliseconds("forward") > milliseconds("optimizer") > 0
    inner = sorted((s["tid"], s["ts"], s["dur"]) for s in spans if s["cat"] != "step")
    for (stream, start, length), (next_stream, next_start, _) in itertools.pairwise(inner):
        assert stream != next_stream or start + length <= next_start + 0.01


def test_the_docs_give_each_published_rows_true_error():
    method = runpy.run_path(str(ROOT / "tests" / "plan" / "fit_a100.py"))
    docs = (ROOT / "docs" / "planning.md").read_text()
    errors = []
    for row in method["FITTED"] + method["HELD_OUT"]:
        seconds = method["predict"](PROGRAM, "a100", row)
        assert method["table_line"](row, seconds) in docs
        errors.append(abs(seconds / row.seconds - 1))
    assert f"median error is {statistics.median(errors[6:]):.1%}" in docs


@needs_standins
def test_train_refuses_with_a_setting_that_fits_and_auto_finds_it(tmp_path):
    job = Job(tmp_path, num_hidden_layers=4)
    options = {"device": "cuda", "seq_len": 8, "global_batch": 32, "steps": 1}
    sizes = [plan(model=job.model, hardware="h100", recompute=n, **options) for n in (1, 2)]
    # The plan's reserve is for what has been taken before `train` looks. That keeps 256 MiB free.
    room = sum(size["total_bytes"] for size in sizes) // 2 + (256 - 2560) * 2**20
    variables = os.environ | {"FLATSHARD_STANDIN_MEMORY": str(room)}
    message = refusal(job.command(program=STANDIN, **options), env=variables)
    assert message.endswith("It fits with --recompute 2")
    assert not job.out.exists()
    done = succeed(job.command(program=STANDIN, recompute="auto", **options), env=variables)
    assert "--recompute auto chose 2 of the 4 layers" in done.stdout
    assert read_metrics(job.out)[0]["peak_bytes"] == sizes[1]["peak_bytes"]


def test_train_refuses_activations_that_no_host_holds(tmp_path):
    job = Job(tmp_path, intermediate_size=2**22, hidden_size=6, num_hidden_layers=1)
    write_tokens(job.data, [1] * 2**19)
    done = run(job.command(device="cpu", seq_len=2**18, global_batch=1, recompute="auto"))
    assert done.returncode == 1
    assert re.search(r"does not fit in memory: it needs .* TiB.*shorter --seq-len", done.stderr)
    assert not job.out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "tpu"}, "`tpu` is neither a file nor one of a100, h100, h200, b200 or cpu"),
        ({"hardware": None}, "--hardware is required"),
        ({"model": None}, "--model is required"),
        ({"ranks": 0}, "--ranks is 0"),
        ({"tokens": "3 trillion"}, "`3 trillion` is not a count"),
        ({"recompute": 5}, "more than the 4 layers"),
        ({"global_batch": 10, "micro_batch": 4}, "use 8 or 12"),
        ({"device": "cuda"}, "--device cuda contradicts --hardware cpu"),
        ({"cuda_graph": True}, "--cuda-graph needs a GPU"),
        ({"trace": "/absent/step.json"}, "/absent"),
    ],
)
def test_bad_options(options, message):
    assert message in refusal(plan_command(**options))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base = ", "line 1: not valid TOML"),
        ("", "it needs a `base`"),
        ('base = "tpu"', "`base` must be a100"),
        ('device = "cpu"', "`ranks_per_node` is missing"),
        ('base = "h100"\nmemory = 3', "unknown key `memory`"),
        ('base = "h100"\n[node]\ninterference = 2', "`node.interference` must be a number from 0"),
        ('base = "h100"\nmemory_bytes = nan', "`memory_bytes` must be a number"),
    ],
)
def test_bad_profiles(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    found = refusal(plan_command(hardware=tmp_path / "bad.toml"))
    assert message in found
    assert "bad.toml" in found
