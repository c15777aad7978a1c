"""Sets the flag, and prints the engine's thread count here and in each kind of child process."""

import json
import multiprocessing
import os
import sys

os.environ["FLAGS_use_bridge"] = "1"  # noqa: SIM112

import paddle


def affine(x):
    return x * 2 + 1


def threads():
    """Compiles and runs a new program, and returns its count."""
    report = sys.modules["paddle_bridge"].report
    before = report()["engine_runs"]
    assert paddle.jit.to_static(affine, full_graph=True)(paddle.ones([1 << 17])).numpy().max() == 3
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


if __name__ == "__main__":
    counts = {"parent": threads()} | {method: in_child(method) for method in ("fork", "spawn")}
    [batch] = paddle.io.DataLoader(Counts(), num_workers=1)
    counts["DataLoader"] = batch.item()
    print(json.dumps(counts))
