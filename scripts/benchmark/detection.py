"""Times an exported Mask R-CNN in the Predictor, with and without the bridge, and compares results.

    python detection.py

Needs `scripts/install-libraries`. FULL=1 gives the published sizes.
"""

import itertools
import json
import sys
from collections.abc import Callable

import numpy as np
from libraries.sizes import size
from library_models import LIBRARIES
from processes import BRIDGE, CACHE, THREADS, figures_of
from turns import figures_in_turns, typical_ms

STEM = CACHE / size("mask_rcnn_full", "mask_rcnn") / "inference"
IMAGE = size((800, 1216), (256, 320))


def predictor() -> Callable[[], list[np.ndarray]]:
    """Returns a step that detects in one of a few images, so that the numbers of boxes vary."""
    from paddle import inference

    config = inference.Config(f"{STEM}.json", f"{STEM}.pdiparams")
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(THREADS)
    config.disable_mkldnn()  # with which Paddle 3.3 fails on this model
    model = inference.create_predictor(config)
    noise = np.random.default_rng(0).standard_normal((3, 1, 3, *IMAGE), "float32")
    images = itertools.cycle(noise)

    def step() -> list[np.ndarray]:
        feed = {"image": next(images), "im_shape": [IMAGE], "scale_factor": [[1, 1]]}
        for name, array in feed.items():
            model.get_input_handle(name).copy_from_cpu(np.asarray(array, "float32"))
        model.run()
        return [model.get_output_handle(name).copy_to_cpu() for name in model.get_output_names()]

    return step


def work(job: str) -> dict[str, object]:
    if job == "export":
        from libraries.mask_rcnn import export

        export(STEM)
        return {"saved": 1}
    step = predictor()
    boxes = np.concatenate([step()[0] for _ in range(3)])
    return {"ms": typical_ms(step), "boxes": boxes.tolist()}


def main() -> None:
    if not STEM.with_suffix(".json").exists():
        figures_of(__file__, "export", PYTHONPATH=str(LIBRARIES / "paddle"))
    runs = figures_in_turns(__file__, {"paddle": (("time",), {}), "bridge": (("time",), BRIDGE)})
    for name, run in runs.items():
        print(f"{name:8}{run['ms']:8.1f} ms, {len(run['boxes'])} boxes")
    error = np.abs(np.subtract(runs["bridge"]["boxes"], runs["paddle"]["boxes"])).max(0)
    print("The largest differences in label, score and corners:", error)


if __name__ == "__main__":
    print(json.dumps(work(sys.argv[1]))) if sys.argv[1:] else main()
