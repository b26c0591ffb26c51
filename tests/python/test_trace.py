"""`train --trace`, and what a run records of its ranks."""

import json
from collections import Counter, defaultdict

import pytest
from support import ON_STANDINS, STANDIN, Job, outcome, read_metrics, refusal, succeed

LAYERS = 3


def read_tracks(out):
    """(process, thread) -> its spans, with `start` and `end` in whole nanoseconds."""
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            start = round(event["ts"] * 1000)
            span = event | {"start": start, "end": start + round(event["dur"] * 1000)}
            tracks[processes[event["pid"]], threads[event["tid"]]].append(span)
    return tracks


def of(spans, category):
    return [span for span in spans if span["cat"] == category]


def traced_steps(out):
    return [span["name"] for span in of(read_tracks(out)["rank 0 (measured)", "compute"], "step")]


@pytest.fixture(scope="module", params=["own", "cuda stand-ins"])
def runs(request, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("trace"))
    options = {"ranks": 2, "steps": 12, "micro_batch": 3}
    if request.param != "own":
        if not STANDIN.exists():
            pytest.skip("this build has no CUDA back end")
        options |= ON_STANDINS
    return job.train("traced", trace=True, **options), job.train("plain", **options)


def test_tracing_changes_neither_bits_nor_memory(runs):
    traced, plain = runs
    assert outcome(traced) == outcome(plain)
    assert read_metrics(traced)[-1]["peak_bytes"] == read_metrics(plain)[-1]["peak_bytes"]
    assert not (plain / "trace.json").exists()


def test_every_stream_shows_its_work_in_three_steady_steps(runs):
    tracks = read_tracks(runs[0])
    assert traced_steps(runs[0]) == ["step 3", "step 4", "step 5"]
    assert len(tracks) == 6
    for rank in ("rank 0 (measured)", "rank 1 (measured)"):
        names = Counter(span["name"] for span in tracks[rank, "compute"])
        assert names["optimizer"] == names["all-reduce the loss"] == 3
        backwards = {span["name"].split()[1] for span in of(tracks[rank, "compute"], "backward")}
        assert len(backwards) == LAYERS + 2
        reductions = Counter(span["name"] for span in tracks[rank, "reduce"])
        assert reductions == {f"reduce-scatter {unit}": 3 for unit in backwards}
        assert {span["cat"] for span in tracks[rank, "gather"]} == {"all-gather"}


def test_spans_nest_as_perfetto_requires(runs):
    for spans in read_tracks(runs[0]).values():
        open_ends = []
        for span in spans:
            assert 0 <= span["start"] <= span["end"]
            open_ends = [end for end in open_ends if end > span["start"]]
            assert all(span["end"] <= end for end in open_ends), span
            open_ends.append(span["end"])


def test_times_keep_the_order_that_the_events_enforce(runs):
    tracks = read_tracks(runs[0])
    for rank in ("rank 0 (measured)", "rank 1 (measured)"):
        compute = tracks[rank, "compute"]
        for step in of(compute, "step"):
            end_of = {s["name"]: s["end"] for s in compute if s["start"] < step["end"]}
            inside = [s for s in tracks[rank, "reduce"] if step["start"] < s["end"] <= step["end"]]
            assert len(inside) == LAYERS + 2
            for span in inside:
                assert span["start"] >= end_of["backward " + span["name"].split()[1]]
                assert span["end"] <= end_of["wait all reduced"]


def test_ranks_are_compared_without_a_trace(runs):
    lines = read_metrics(runs[1], "slowest_rank")
    assert [line["step"] for line in lines] == [10, 12]
    own = [line["step_ms"] - line["exposed_comm_ms"] for line in read_metrics(runs[1])]
    for line, steps in zip(lines, (own[:10], own[10:]), strict=True):
        assert line["slowest_rank_ms"] >= line["median_rank_ms"]
        of_rank_0 = line["slowest_rank_ms" if line["slowest_rank"] == 0 else "median_rank_ms"]
        assert of_rank_0 == pytest.approx(sum(steps) / len(steps))


def test_a_short_or_resumed_job_traces_the_steps_that_it_has(tmp_path):
    job = Job(tmp_path)
    assert traced_steps(job.train(steps=6, stop_after=2, trace=True)) == ["step 2"]
    job.train(steps=6, trace=True, eval_data=job.data, eval_every=5)
    assert traced_steps(job.out) == ["step 5", "step 6"]
    assert "--trace wrote nothing" in succeed(job.command(steps=6, trace=True)).stderr
    assert traced_steps(job.out) == ["step 5", "step 6"]


def test_another_file_of_that_name_is_kept_and_training_goes_on(tmp_path):
    job = Job(tmp_path)
    job.train(stop_after=1)
    (job.out / "trace.json").write_text("mine")
    assert "is not a timeline" in succeed(job.command(steps=6, trace=True)).stderr
    assert (job.out / "trace.json").read_text() == "mine"
    assert len(read_metrics(job.out)) == 6


def test_a_graph_cannot_be_traced(tmp_path):
    assert "--trace cannot see into" in refusal(Job(tmp_path).command(trace=True, cuda_graph=True))
