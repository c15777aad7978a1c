"""Sets the flag, and prints the engine's thread count here and in each kind of child process."""

import json
import multiprocessing
import os
import subprocess
import sys

os.environ["FLAGS_use_bridge"] = "1"

import paddle


def threads():
    """Runs a program that no other process has compiled, and returns its count."""
    report = sys.modules["paddle_bridge"].report
    before = report()["engine_runs"]
    double = paddle.jit.to_static(lambda x: x * 2 + 1, full_graph=True)
    assert double(paddle.ones([1 << 17])).numpy().max() == 3
    assert report()["engine_runs"] > before
    return report()["programs"][-1]["threads"]


def send_threads(queue):
    queue.put(threads())


def in_child(method):
    context = multiprocessing.get_context(method)
    child = context.Process(target=send_threads, args=[queue := context.SimpleQueue()])
    child.start()
    child.join()
    return None if child.exitcode else queue.get()


class Counts(paddle.io.IterableDataset):
    def __iter__(self):
        yield threads()


if sys.argv[1:]:
    print(threads())
elif __name__ == "__main__":
    counts = {"parent": threads()} | {method: in_child(method) for method in ("fork", "spawn")}
    counts["subprocess"] = int(subprocess.check_output([sys.executable, __file__, "child"]))
    [counts["DataLoader"]] = map(int, paddle.io.DataLoader(Counts(), num_workers=1))
    print(json.dumps(counts))
