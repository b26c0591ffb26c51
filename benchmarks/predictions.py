"""How close `flatshard plan` comes to the measured step, with a profile from `flatshard doctor`.

Run it as `python -m benchmarks.predictions`, on an otherwise idle machine.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.command_line import add_program, at_least, run_main, say
from benchmarks.contenders import flatshard_command, read_column, scratch_folder
from benchmarks.errors import BenchmarkError
from benchmarks.inputs import Inputs, write_inputs
from benchmarks.launch import launch, why_no_link
from benchmarks.workloads import DEFAULT_WORKLOADS, DTYPES, WARMUP_STEPS, WORKLOADS, Case

STEPS = 6


def profile(program: Path, folder: Path, link_mbit: int | None, number: int) -> Path:
    path = folder / f"profile-{link_mbit}-{number}.toml"
    if not path.exists():
        doctor = [str(program), "doctor", "--device", "cpu", "--profile", str(path)]
        launch(doctor, folder, {}, link_mbit)
    return path


def compare(program: Path, case: Case, inputs: Inputs, hardware: Path) -> tuple[float, float]:
    """The predicted step and the measured one, in milliseconds."""
    with scratch_folder(inputs) as folder:
        train = flatshard_command(program, case, inputs, folder / "out")
        launch(train, folder, {}, case.workload.link_mbit)
        steps = read_column(folder / "out" / "metrics.jsonl", "step_ms")
    plan = [str(program), "plan", *train[2:], "--hardware", str(hardware), "--json"]
    plan += ["--ranks", str(case.workload.ranks)]
    done = subprocess.run(plan, capture_output=True, text=True)
    if done.returncode != 0:
        raise BenchmarkError(done.stderr.strip())
    return json.loads(done.stdout)["step_ms"], median(steps[WARMUP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__)
    add_program(parser)
    parser.add_argument("--rounds", type=at_least(1), default=3)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    args = parser.parse_args()
    program, workloads = args.program, []
    for workload in (WORKLOADS[name] for name in DEFAULT_WORKLOADS):
        if workload.link_mbit is not None and (reason := why_no_link(workload.link_mbit)):
            say(f"Not run: {workload.name}, since its link cannot be made ({reason})")
        else:
            workloads.append(workload)
    cases = [Case(w, dtype, STEPS) for w in workloads for dtype in w.dtypes if dtype in args.dtypes]
    pairs: dict[str, list[tuple[float, float]]] = {case.label: [] for case in cases}
    with tempfile.TemporaryDirectory(prefix="flatshard-benchmark-") as name:
        scratch = Path(name).resolve()
        inputs = {w.name: write_inputs(w, STEPS, scratch / w.name, False) for w in workloads}
        # A shared machine's speed drifts, so each round has profiles of its own.
        for number in range(args.rounds):
            for case in cases:
                hardware = profile(program, scratch, case.workload.link_mbit, number)
                found = compare(program, case, inputs[case.workload.name], hardware)
                pairs[case.label].append(found)
    print("| Workload | Predicted, ms | Measured, ms | Error | In each round |")
    print("|---|---|---|---|---|")
    for label, rounds in pairs.items():
        predicted, measured = (median(column) for column in zip(*rounds, strict=True))
        each = ", ".join(f"{one / other - 1:+.0%}" for one, other in rounds)
        error = predicted / measured - 1
        print(f"| {label} | {predicted:.0f} | {measured:.0f} | {error:+.1%} | {each} |")


if __name__ == "__main__":
    run_main(main)
