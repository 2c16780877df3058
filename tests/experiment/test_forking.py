"""Process selection on a host with an accelerator, emulated by a PrivateUse1 backend in real subprocesses."""

import fcntl
import io
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fleetlearn
from fleetlearn.experiment.local_runs import allocate_workers
from fleetlearn.experiment.pickling import dump_by_value
from fleetlearn.forking import start_forked_process
from tests.processes import is_running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

TIMEOUT_S = 120

# Every interpreter imports this at startup, so a new one has the accelerator too.
SITECUSTOMIZE = """
import torch

if not torch.cuda.device_count():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend()
"""

PRELUDE = """
import json, logging, os, sys, threading
from pathlib import Path
import torch
from torch import nn
import fleetlearn
from fleetlearn.forking import can_fork
from fleetlearn.methods.gossip import Gossip

SETTINGS, outcomes, messages = json.loads(sys.argv[1]), {}, []

class ListHandler(logging.Handler):
    def emit(self, record):
        messages.append(record.getMessage())

logging.basicConfig(handlers=[ListHandler()])
logging.getLogger("user").setLevel(logging.INFO)

def call_backward():
    torch.ones(1, requires_grad=True).sum().backward()

def record_call(name, function, method, overrides={}, jobs=2):
    messages.clear()
    progress, outcome = [], {"pid": os.getpid()}
    try:
        results = function(
            "demo", method, set=SETTINGS | overrides, out=name, jobs=jobs, progress=lambda *args: progress.append(args)
        )
        results = results if isinstance(results, list) else [results]
        outcome["results"] = [result.model_dump(mode="json", exclude={"wall_s", "out"}) for result in results]
        outcome["weights"] = [[file.read_bytes().hex() for file in sorted(r.out.glob("weights/*"))] for r in results]
    except Exception as error:
        outcome["error"] = [type(error).__name__, str(error)]
    outcomes[name] = outcome | {"progress": progress, "messages": list(messages), "can_fork": can_fork()}
    Path("outcomes.json").write_text(json.dumps(outcomes))
"""

RUNS_SCRIPT = """
import local_layers

with open("executions", "a") as file:
    file.write("x")

class Logged(Gossip):
    fraction: float = 0.5

    async def run(self, node):
        logging.getLogger("user").info("pid %d", os.getpid())
        await super().run(node)

class Failing(Gossip):
    is_bad_input: bool = False

    async def run(self, node):
        raise fleetlearn.InputError("invalid setting") if self.is_bad_input else ZeroDivisionError("in the method")

local_layers.SCALE = 0.25
features = torch.randn(64, 4)
samples = [(row, int(row.sum() > 0)) for row in features]
model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 8)), local_layers.Scale(), nn.Linear(8, 2))
objects = {"task.name": fleetlearn.Task(model, samples, samples), "task.data": None}
lock = threading.Lock()
unpicklable = objects | {"task.name": lambda fleet: lock and objects["task.name"]}
methods = [Logged(fraction=0.25), "plugin/method.py:FromFile", Failing]

outcomes["missed_detection_count"] = 0
for _ in range(20):
    if not (pid := os.fork()):
        call_backward()
        os._exit(can_fork())
    outcomes["missed_detection_count"] += os.waitpid(pid, 0)[1] != 0

record_call("forked run", fleetlearn.run, methods[0], objects, jobs=2)
record_call("forked failure", fleetlearn.run, Failing)
record_call("forked bad input", fleetlearn.run, Failing(is_bad_input=True))
record_call("forked compare", fleetlearn.compare, methods, objects)
call_backward()
record_call("in-process run", fleetlearn.run, methods[0], objects, jobs=1)
record_call("new compare", fleetlearn.compare, methods, objects)
record_call("new failure", fleetlearn.run, Failing)
record_call("unpicklable compare", fleetlearn.compare, methods, unpicklable)
record_call("unpicklable rehearse", fleetlearn.rehearse, "gossip", unpicklable)
"""

USER_FILES = {
    "local_layers.py": """
from torch import nn

SCALE = 1.0

class Scale(nn.Module):
    def forward(self, inputs):
        return SCALE * inputs
""",
    "plugin/method.py": "from method_base import Base\n\nclass FromFile(Base):\n    pass\n",
    "plugin/method_base.py": "from fleetlearn.methods.gossip import Gossip\n\nclass Base(Gossip):\n    pass\n",
}

REHEARSAL_SCRIPT = """
record_call("forked", fleetlearn.rehearse, "gossip", {"duration": 4})
call_backward()
record_call("new", fleetlearn.rehearse, "gossip", {"duration": 4})
"""

SIGNALS_SCRIPT = """
import signal, time

class Blocking(Gossip):
    async def run(self, node):
        Path("pids.tmp").write_text(f"{os.getpid()} {os.getppid()}")
        Path("pids.tmp").rename("pids")
        time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
call_backward()
try:
    fleetlearn.run("demo", Blocking, set=SETTINGS, out="first", jobs=2)
except KeyboardInterrupt:
    Path("pids").rename("interrupted")
fleetlearn.run("demo", Blocking, set=SETTINGS, out="second", jobs=2)
"""

DRIVER_SOURCE = """
static int status = 3;
int cuInit(unsigned flags) { return status = 0; }
int cuDeviceGetCount(int *count) { *count = 1; return status; }
"""

DRIVER_SCRIPT = """
import ctypes
from fleetlearn.forking import can_fork

driver = ctypes.CDLL("./libcuda.so.1")
assert can_fork() and can_fork()
driver.cuInit(0)
assert not can_fork()
"""


@contextmanager
def start_script(directory, source, settings):
    """The script has no main guard, and leads its own process group."""
    files = USER_FILES | {"startup/sitecustomize.py": SITECUSTOMIZE, "script.py": PRELUDE + source}
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    python_path = os.pathsep.join([str(directory / "startup"), str(Path(fleetlearn.__file__).parents[1])])
    command = [sys.executable, "script.py", json.dumps(settings | {"training.device": "cpu"})]
    environment = os.environ | {"PYTHONPATH": python_path}
    with subprocess.Popen(command, cwd=directory, env=environment, process_group=0) as process:
        try:
            yield process
        finally:
            process.kill()


def run_script(directory, source, settings):
    with start_script(directory, source, settings) as process:
        assert process.wait(TIMEOUT_S) == 0
    return json.loads((directory / "outcomes.json").read_text())


def get_run_pids(outcome):
    return {int(message.split()[1]) for message in outcome["messages"] if message.startswith("pid ")}


def copy_by_pickling(value):
    dump_by_value(value, buffer := io.BytesIO())
    return pickle.loads(buffer.getvalue())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, small):
    directory = tmp_path_factory.mktemp("script")
    return run_script(directory, RUNS_SCRIPT, small) | {"executions": (directory / "executions").read_text()}


def test_can_fork_is_false_immediately_after_the_first_backward_pass(outcomes):
    assert outcomes["missed_detection_count"] == 0


def test_runs_leave_the_caller_forkable_until_it_calls_backward(outcomes):
    assert outcomes["forked run"]["can_fork"] and outcomes["forked compare"]["can_fork"]
    assert not outcomes["in-process run"]["can_fork"]


@pytest.mark.parametrize(
    ("name", "is_in_caller"),
    [
        ("forked run", False),
        ("forked compare", False),
        ("new compare", False),
        ("in-process run", True),
        ("unpicklable compare", True),
    ],
)
def test_progress_and_log_records_arrive_from_the_expected_process(outcomes, name, is_in_caller):
    outcome = outcomes[name]
    (run_pid,) = get_run_pids(outcome)
    assert (run_pid == outcome["pid"]) == is_in_caller
    assert outcome["messages"].count(f"pid {run_pid}") == 4  # one for each vehicle
    assert ["Logged", 1] in outcome["progress"]


def test_results_are_bit_identical_in_every_process(outcomes):
    expected = outcomes["forked compare"]
    assert [result["error"] for result in expected["results"]] == [None, None, "ZeroDivisionError: in the method"]
    assert expected["weights"][0]
    for key in ("results", "weights"):
        assert outcomes["new compare"][key] == outcomes["unpicklable compare"][key] == expected[key]
        assert outcomes["forked run"][key] == outcomes["in-process run"][key] == expected[key][:1]


def test_a_new_interpreter_does_not_import_the_main_module(outcomes):
    assert outcomes["executions"] == "x"


@pytest.mark.parametrize("name", ["forked failure", "new failure"])
def test_a_single_runs_failure_is_raised_with_the_childs_traceback(outcomes, name):
    error_type, text = outcomes[name]["error"]
    assert error_type == "RunError"
    assert text.startswith("ZeroDivisionError: in the method") and 'script.py", line' in text


def test_bad_input_in_a_child_is_an_input_error(outcomes):
    assert outcomes["forked bad input"]["error"] == ["InputError", "invalid setting"]


def test_unpicklable_objects_are_reported(outcomes):
    assert sum("cannot pickle '_thread.lock'" in text for text in outcomes["unpicklable compare"]["messages"]) == 1
    error_type, text = outcomes["unpicklable rehearse"]["error"]
    assert error_type == "InputError" and "cannot pickle '_thread.lock'" in text


def test_rehearse_works_before_and_after_a_backward_pass(tmp_path, small):
    outcomes = run_script(tmp_path, REHEARSAL_SCRIPT, small)
    for outcome in outcomes.values():
        assert outcome.get("error") is None
        assert outcome["results"][0]["samples_trained"]
    assert outcomes["forked"]["can_fork"]


def test_descendants_exit_on_ctrl_c_and_when_the_caller_is_killed(tmp_path, small):
    with start_script(tmp_path, SIGNALS_SCRIPT, small) as process:
        wait_until(lambda: Path("pids").exists() or process.poll() is not None, TIMEOUT_S)
        os.killpg(process.pid, signal.SIGINT)
        wait_until(lambda: Path("interrupted").exists() or process.poll() is not None, TIMEOUT_S)
        assert not any(map(is_running, Path("interrupted").read_text().split()))
        assert not Path("first").exists()

        wait_until(lambda: Path("pids").exists() or process.poll() is not None, TIMEOUT_S)
        pids = Path("pids").read_text().split()
        assert str(process.pid) not in pids and all(map(is_running, pids))
        process.kill()
        wait_until(lambda: not any(map(is_running, pids)), TIMEOUT_S)


@pytest.mark.skipif(not shutil.which("cc"), reason="the mock CUDA driver needs a C compiler")
def test_an_initialised_cuda_driver_prevents_forks():
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=DRIVER_SOURCE, text=True, check=True)
    subprocess.run([sys.executable, "-c", DRIVER_SCRIPT], check=True, timeout=TIMEOUT_S)


@pytest.mark.parametrize(
    ("run_count", "core_count", "expected"),
    [(3, 2, [1, 1, 2]), (1, 8, [8]), (4, 2, [1] * 4), (3, 8, [3, 3, 2]), (6, 4, [1, 1, 1, 1, 2, 2]), (2, 1, [1, 1])],
)
def test_the_last_partial_wave_divides_all_cores(run_count, core_count, expected):
    assert allocate_workers(run_count, core_count) == expected


def test_a_child_has_private_read_offsets_and_keeps_inherited_locks():
    Path("input").write_bytes(b"0123456789")
    parent_end, child_end = multiprocessing.Pipe()

    def read_and_write():
        child_end.recv_bytes()
        output_file.write(b"child ")
        child_end.send_bytes(input_file.read(3))
        child_end.recv_bytes()

    with Path("input").open("rb", buffering=0) as input_file, Path("output").open("wb", buffering=0) as output_file:
        fcntl.flock(input_file, fcntl.LOCK_EX)
        input_file.seek(2)
        process = start_forked_process(read_and_write, daemon=True)
        input_file.seek(7)
        parent_end.send_bytes(b"read")
        assert parent_end.poll(TIMEOUT_S) and parent_end.recv_bytes() == b"234"
        assert input_file.read() == b"789"
        output_file.write(b"parent")
    with Path("input").open("rb") as input_file, pytest.raises(BlockingIOError):
        fcntl.flock(input_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    parent_end.send_bytes(b"exit")
    process.join()
    assert Path("output").read_bytes() == b"child parent"


def test_pickling_keeps_tensor_hooks_and_parameter_subclasses():
    class TaggedParameter(nn.Parameter):
        pass

    weight = TaggedParameter(torch.full((2,), 3.0))
    weight.register_hook(lambda gradient: gradient * weight.detach())
    weight.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", tensor.grad + 1))
    copied = copy_by_pickling(weight)
    copied.sum().backward()
    assert type(copied).__name__ == "TaggedParameter" and copied.grad.tolist() == [4, 4]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "normalise", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.orthogonal]
)
def test_pickling_keeps_reparametrised_modules(normalise):
    module, inputs = normalise(nn.Linear(3, 2)), torch.randn(4, 3)
    copied = copy_by_pickling(module)
    assert not copied.weight.is_leaf
    for layer in (module, copied):
        layer(inputs).square().sum().backward()
    for expected, actual in zip(module.parameters(), copied.parameters(), strict=True):
        assert torch.equal(expected.grad, actual.grad)


def test_pickling_copies_a_shared_storage_once_and_does_not_copy_a_memory_map():
    np.save("array.npy", np.arange(100_000))
    matrix = torch.randn(100, 50)
    rows, array = copy_by_pickling((list(matrix), np.load("array.npy", mmap_mode="r")))
    assert torch.equal(torch.stack(rows), matrix)
    assert len({row.untyped_storage().data_ptr() for row in rows}) == 1
    assert array.filename and array[-1] == 99_999
