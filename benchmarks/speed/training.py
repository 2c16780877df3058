"""Time complete `fedavg` runs against a plain PyTorch loop, pfl, BlazeFL and Flower, on the same hardware.

fleetlearn's time is that of `fleetlearn.run`: reading the data, training, the transfer log, evaluation, and writing
the output directory and report. A peer's time is its training and one final evaluation, without start-up, in the
fastest of its configurations in a short trial. All have the same data, initial weights and allocator settings.

Each peer is timed once. Then the fastest peer and fleetlearn are timed alternately, for the median ratio of their
samples per second. On cuda, there is one ratio for the plain loop and one for the fastest framework.
"""

import argparse
import dataclasses
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import torch
from jobs import CPU_JOBS, GPU_JOBS, Job, build_settings, write_job_file
from launcher import CORE_COUNT, PEERS, PeerError, Runner, Timing, create_runners

import fleetlearn

SCORE_TOLERANCE = 0.05
GPU_PEER_S = 4
"""The target duration of a peer's run on cuda."""
GPU_TIME_LIMIT_S = 300
STARTUP_TIMEOUT_S = 120
TIMEOUTS_S = {"cpu": 600, "cuda": 45}


def scores_match(score: float, expected: float) -> bool:
    return abs(score - expected) <= SCORE_TOLERANCE * max(1, expected)


def measure_peak_gflops() -> float:
    torch.set_num_threads(CORE_COUNT)
    matrix, min_s = torch.randn(2048, 2048), math.inf
    for _ in range(8):
        start_s = time.perf_counter()
        matrix @ matrix
        min_s = min(min_s, time.perf_counter() - start_s)
    return 2 * 2048**3 / min_s / 1e9


@dataclasses.dataclass
class Comparison:
    """The measurements of one job. `runners` and `errors` are shared by all jobs."""

    name: str
    job: Job
    directory: Path
    runners: list[Runner]
    errors: list[str]
    backend: str = "unknown"
    scores: dict[int, float] = dataclasses.field(default_factory=dict)
    """fleetlearn's score for each round count."""

    def __post_init__(self) -> None:
        self.job_file = write_job_file(self.job, self.directory)

    def print_line(self, text: str) -> None:
        print(f"{self.name:12}{text}", flush=True)

    def time_fleetlearn(self, round_count: int) -> float:
        """Return the samples per second, and record the score and the backend."""
        settings = build_settings(self.job, round_count, self.directory)
        with tempfile.TemporaryDirectory() as output_directory:
            start_s = time.perf_counter()
            result = fleetlearn.run("city", "fedavg", set=settings, out=output_directory)
            seconds = time.perf_counter() - start_s
        assert result.samples_trained == self.job.count_samples(round_count) and result.loss is not None
        self.scores[round_count] = result.loss if result.accuracy is None else result.accuracy
        if round_count == self.job.round_count:
            self.backend = str(result.backend)
        return result.samples_trained / seconds

    def time_command(self) -> float:
        """Return the seconds that the job takes as a command, with start-up."""
        settings = build_settings(self.job, self.job.round_count, self.directory)
        options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        with tempfile.TemporaryDirectory() as output_directory:
            command = [sys.executable, "-m", "fleetlearn", "run", "--method=fedavg", f"--out={output_directory}"]
            start_s = time.perf_counter()
            subprocess.run([*command, *options], check=True, capture_output=True)
            return time.perf_counter() - start_s

    def time_peer(self, runner: Runner, round_count: int, min_timeout_s: float = 0) -> Timing | None:
        """Return None if `runner` fails, which is reported and excludes it from the remaining jobs."""
        try:
            return runner.time_job(self.job_file, round_count, max(min_timeout_s, TIMEOUTS_S[self.job.device]))
        except PeerError as error:
            self.print_line(f"{runner.name} FAILED: {error}")
            self.errors.append(f"{self.name}: {runner.name} failed")
            self.runners.remove(runner)
            return None

    def warm_up(self, min_timeout_s: float) -> None:
        """Run one untimed round in each configuration. Flower does so itself, in each run."""
        runners = [runner for runner in self.runners if runner.peer != "Flower"]
        # On the CPU they run sequentially, because OpenMP's busy waiting is very slow on oversubscribed cores.
        with ThreadPoolExecutor(1 if self.job.device == "cpu" else len(runners) or 1) as pool:
            list(pool.map(lambda runner: self.time_peer(runner, 1, min_timeout_s), runners))
        self.time_fleetlearn(1)

    def select_configurations(self, peer: str) -> list[tuple[Runner, int]]:
        """Return the fastest configuration of `peer` in a trial, and the round count to time it with.

        For Flower, return all: its start-up makes a trial as slow as a timed run.
        """
        job, runners = self.job, [runner for runner in self.runners if runner.peer == peer]
        if peer == "Flower":
            return [(runner, min(job.flower_round_count, job.round_count)) for runner in runners]
        trial_rounds = 1 + job.round_count // (20 if job.device == "cpu" else 200)
        timings = {runner: self.time_peer(runner, trial_rounds) for runner in runners}
        round_s = {runner: timing.seconds / trial_rounds for runner, timing in timings.items() if timing}
        if not round_s:
            return []
        trials = ", ".join(f"{runner.label} {1e3 * seconds:,.0f}" for runner, seconds in round_s.items())
        self.print_line(f"  trial of {peer}, in ms a round: {trials}")
        fastest = min(round_s, key=round_s.__getitem__)
        if job.device == "cpu":
            return [(fastest, job.round_count)]
        target_count = GPU_PEER_S / round_s[fastest]
        return [(fastest, min(job.list_round_counts(), key=lambda count: abs(math.log(count / target_count))))]

    def report_peer(self, runner: Runner, round_count: int, rate: float, score: float) -> None:
        if round_count not in self.scores:
            self.time_fleetlearn(round_count)
        expected, note = self.scores[round_count], ""
        if not scores_match(expected, self.scores[self.job.round_count]):
            note = ", still improving" + ("" if scores_match(score, expected) else ", so not comparable")
        elif not scores_match(score, expected):
            note = ", which DIFFER"
            self.errors.append(f"{self.name}: {runner.name} scored {score:.3f}, expected {expected:.3f}")
        self.print_line(
            f"{runner.name:30}{rate:10,.0f} samples/s | {round_count:3} rounds: "
            f"score {score:.3f}, fleetlearn {expected:.3f}{note}"
        )

    def compare_peers(self, repeat_count: int, deadline_s: float) -> float:
        """Print each peer's line and the summary, and return fleetlearn's median samples per second.

        Repeats that would end after `deadline_s` are skipped. With none, the summary is of the first timings.
        """
        job, round_counts, rates = self.job, {}, {}
        first_rate = self.time_fleetlearn(job.round_count)
        self.print_line(
            f"{'fleetlearn':30}{first_rate:10,.0f} samples/s | {job.round_count:3} rounds: "
            f"score {self.scores[job.round_count]:.3f}"
        )
        for runner, round_count in chain.from_iterable(map(self.select_configurations, PEERS)):
            if timing := self.time_peer(runner, round_count):
                round_counts[runner], rates[runner] = round_count, job.count_samples(round_count) / timing.seconds
                self.report_peer(runner, round_count, rates[runner], timing.score)

        frameworks = [runner for runner in rates if runner.peer != "plain"]
        groups = [list(rates)] if job.device == "cpu" else [list(rates.keys() - frameworks), frameworks]
        baselines = [max(group, key=rates.__getitem__) for group in groups if group]
        repeat_s = job.count_samples(job.round_count) / first_rate
        repeat_s += sum(job.count_samples(round_counts[runner]) / rates[runner] for runner in baselines)
        ratios: dict[Runner, list[float]] = {runner: [] for runner in baselines}
        fleetlearn_rates = []
        while len(fleetlearn_rates) < repeat_count and time.monotonic() + repeat_s < deadline_s:
            timings = {
                runner: self.time_peer(runner, round_counts[runner]) for runner in baselines if runner in self.runners
            }
            fleetlearn_rates.append(self.time_fleetlearn(job.round_count))
            for runner, timing in timings.items():
                if timing:
                    ratios[runner].append(
                        fleetlearn_rates[-1] * timing.seconds / job.count_samples(round_counts[runner])
                    )

        median_rate = statistics.median(fleetlearn_rates or [first_rate])
        summary = [f"SUMMARY backend {self.backend}, {median_rate:,.0f} samples/s"]
        for runner in baselines:
            values = ratios[runner] or [first_rate / rates[runner]]
            spread = f"{min(values):.2f}-{max(values):.2f}, n={len(values)}"
            summary.append(f"{statistics.median(values):.2f}x ({spread}) {runner.name}")
        self.print_line(" | ".join(summary))
        return median_rate

    def report_durations(self, rate: float, peak_gflops: float) -> None:
        python_s = self.job.count_samples(self.job.round_count) / rate
        utilization = f"; {self.job.mflop * rate / 1e3 / peak_gflops:.0%} of the peak" if self.job.mflop else ""
        self.print_line(
            f"fleetlearn takes {python_s:.1f} s in Python and {self.time_command():.1f} s as a command{utilization}"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--job", choices=CPU_JOBS | GPU_JOBS, action="append", help="default: all for the device")
    parser.add_argument("--peer", choices=[*PEERS, "none"], action="append", help="default: all for the device")
    parser.add_argument("--repeats", type=int, default=3, help="alternating timings for the summary (default: 3)")
    parser.add_argument("--rounds", type=int, help="override the jobs' round counts")
    parser.add_argument(
        "--processes", type=int, nargs="+", help="process counts to try (default: the core count; on cuda, 4 8)"
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        help=f"skip repeats, then jobs, to end in about these seconds (default: none; on cuda, {GPU_TIME_LIMIT_S})",
    )
    parser.add_argument("--python", help="interpreter for pfl and Flower (default: .venv-peers'; on cuda, this one)")
    arguments, _ = parser.parse_known_args()
    if arguments.device == "cpu":
        parser.set_defaults(jobs=CPU_JOBS, processes=[CORE_COUNT], time_limit=math.inf, python=".venv-peers/bin/python")
    else:
        parser.set_defaults(jobs=GPU_JOBS, processes=[4, 8], time_limit=GPU_TIME_LIMIT_S, python=sys.executable)
    arguments = parser.parse_args()
    if unsupported := set(arguments.job or ()) - arguments.jobs.keys():
        parser.error(f"--device {arguments.device} has no job {', '.join(sorted(unsupported))}")
    return arguments


def main() -> None:
    arguments, start_s = parse_arguments(), time.monotonic()
    names, is_cpu, errors = arguments.job or list(arguments.jobs), arguments.device == "cpu", []
    runners = create_runners(arguments.device, arguments.python, arguments.processes)
    runners = [runner for runner in runners if runner.peer in (arguments.peer or PEERS)]
    peak_gflops = measure_peak_gflops() if is_cpu else 0
    hardware = f"matrix multiplication peaks at {peak_gflops:.0f} GFLOP/s" if is_cpu else torch.cuda.get_device_name()
    print(f"{CORE_COUNT} cores, torch {torch.__version__}; {hardware}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        try:
            for index, name in enumerate(names):
                remaining_s = start_s + arguments.time_limit - time.monotonic()
                if index and remaining_s < (time.monotonic() - start_s) / index / 2:
                    errors.append(f"{name}: skipped, --time-limit={arguments.time_limit:g}")
                    continue
                deadline_s = time.monotonic() + remaining_s / (len(names) - index)
                job = arguments.jobs[name]
                job = dataclasses.replace(job, round_count=arguments.rounds or job.round_count)
                try:
                    comparison = Comparison(name, job, Path(directory), runners, errors)
                    comparison.warm_up(0 if index else STARTUP_TIMEOUT_S)
                    rate = comparison.compare_peers(arguments.repeats, deadline_s)
                    if is_cpu:
                        comparison.report_durations(rate, peak_gflops)
                    comparison.job_file.unlink()
                except Exception:
                    traceback.print_exc()
                    errors.append(f"{name}: fleetlearn failed")
        finally:
            with ThreadPoolExecutor(len(runners) or 1) as pool:
                list(pool.map(Runner.stop_processes, runners))
    print(f"Finished in {time.monotonic() - start_s:.0f} s", flush=True)
    sys.exit("\n".join(errors) or 0)


if __name__ == "__main__":
    main()
