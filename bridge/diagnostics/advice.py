"""Says what a user can do about a cost, in one line. The first pattern that matches decides."""

import re
from collections.abc import Mapping
from typing import Any

SEE_THE_PAGE = "The engine takes longest. FLAGS_bridge_report=run.html times its kernels."
_REPORT_IT = "This is the bridge's fault. FLAGS_bridge_strict=1 gives a traceback to report."

_ADVICE = {
    "fallback": {
        r"FLAGS_bridge_deny": "Take it out of FLAGS_bridge_deny.",
        r"FLAGS_bridge_check": "Turn FLAGS_bridge_check off.",
        r"FLAGS_use_onednn": "Turn FLAGS_use_onednn off. The engine calls oneDNN itself.",
        r"FLAGS_check_nan_inf": "Turn FLAGS_check_nan_inf off.",
        r"(bridge|translator) failed|not be compiled": _REPORT_IT,
        r"config asks for": "Take that out of the config, and the engine can serve the model.",
        r"handed back for its": "Export the model without that op, and the engine can serve it.",
        r"handed back": "Export the model again with this Paddle, or leave it to Paddle.",
        r"call was declined": "Give the program inputs of the types and shapes that it declares.",
        r"no translator": "Write it with ops that docs/ops.md lists, or move it out of the step.",
        r"custom op": "Write it with Paddle's own ops, which the engine can fuse.",
        r"between fallbacks": "Remove the fallbacks around it, and the engine takes it too.",
        r"tiny|too little work": "Each is too small for the engine. Work on whole batches at once.",
        r"not recurred|first call of": (
            "Code is compiled once it repeats. Run more steps, with the same ops in each."
        ),
        r"attribute has a new": "Keep that attribute constant from step to step.",
        r"type or layout|an operand is": "Cast the operands to a type such as float32 or int64.",
        r"shared outside": "Clone a tensor before sharing it with NumPy or DLPack.",
        r"small part": "Build the whole tensor at once, with concat, where or scatter.",
        r"out of range": "Check the indices and labels that reach this line.",
        r"lacks the memory": "Use a smaller batch, or give the process more memory.",
        r"its device failed": "On a GPU, the warning on stderr names the fault. Check nvidia-smi.",
        r"control flow|^inside ": "Write the branch with paddle.where; docs/loops.md covers loops.",
        r"Paddle's interpreter": "Feed and fetch less, or give each call a larger batch.",
        r"": "Avoid this case of the op, or write it with ops that docs/ops.md lists.",
    },
    "flush": {
        r"is read": "It stops fusion here. Read after the step, or branch with paddle.where.",
        r"another thread": "Read a tensor before you hand it to another thread.",
        r"sparse gradient": "Give the embedding indices that no pending op computes.",
        r"first of its kind": "This ends once each kind of call has been seen. Run more steps.",
        r"": "It stops fusion here. Move this use of the tensor to the end of the step.",
    },
    "recompilation": {
        r"varies in": "This settles after a few values. Or keep that size or number fixed.",
        r"sizes|shape": "Pad the inputs to a few sizes, and avoid sizes of 1.",
        r"a program is new": "If this recurs, reuse the program, or give to_static an input_spec.",
        r"frozen weights": "Change the weights less often between calls for inference.",
        r"": "New code is compiled once. If this recurs, keep the same ops in each step.",
    },
}

# No other ops can stand in for these.
_FOR_UNTRANSLATED = {
    r"uniform|gaussian|randint|randperm|bernoulli|multinomial": (
        "Paddle draws these, so that a seed gives its numbers. Draw fewer, or before the step."
    ),
    r"arange": "Make the range once, and keep it for later steps.",
}

_FOR_SHARE = {
    "engine": SEE_THE_PAGE,
    "paddle": "Paddle's kernels take longest, for the reasons below.",
    "python": "Python takes longest. Use larger batches or to_static, or profile the script.",
    "compiling": "Compiling takes longest, for the reasons below.",
    "data": "Loading data takes longest. Give the DataLoader more workers, or less to do.",
    "waiting": "The thread mostly waits: for input or output, a lock, or a core that others use.",
}


def for_cost(cost: Mapping[str, Any]) -> str:
    for pattern, advice in _FOR_UNTRANSLATED.items():
        if "no translator" in cost["reason"] and re.search(pattern, " ".join(cost["ops"])):
            return advice
    patterns = _ADVICE[cost["kind"]].items()
    return next(advice for pattern, advice in patterns if re.search(pattern, cost["reason"]))


def for_step(step: Mapping[str, Any], time: Mapping[str, Any]) -> str:
    largest = max(step["shares"], key=step["shares"].get)
    between, flag = step["between_seconds"], time["unrecorded_by"]
    if flag and largest in ("python", "waiting") and between is None:
        return f"{flag} leaves dygraph to Paddle, whose kernels then count as Python."
    elsewhere = sum(seconds - step["shares"][name] for name, seconds in time["shares"].items())
    if step["kind"] == "run" and largest == "waiting" and elsewhere > step["seconds"] / 10:
        return "Other threads do the work, and repeat no step. Only the whole run counts them."
    if between and between > step["seconds"] and len(time["steps"]) == 1:
        return "More time passes between the calls than in them. Profile the script's own code."
    return _FOR_SHARE[largest]
