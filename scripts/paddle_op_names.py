"""Writes bridge/flags/paddle_ops.py from the Paddle that is installed."""

import re
import textwrap
from pathlib import Path

import paddle
from paddle.base import core

from paddle_bridge.flags import paddle_ops
from paddle_bridge.flags.deniable import forward_op
from paddle_bridge.ops.registry import TRANSLATORS

TEMPLATE = '''\
"""Names Paddle's ops of both IRs, and its kernels. scripts/paddle_op_names.py writes this file."""

_NAMES = """
{}
"""
PADDLE_OPS = frozenset(_NAMES.split())
'''


def op_names() -> set[str]:
    """Python cannot list PIR's ops, so their names come from the headers that declare them."""
    headers = Path(paddle.sysconfig.get_include(), "paddle")
    declaration = re.compile(r'name\(\)\s*{\s*return "(\w+\.\w+)";')
    folders = headers / "fluid/pir/dialect", headers / "pir/include"
    texts = (path.read_text("utf-8") for folder in folders for path in folder.rglob("*.h"))
    in_pir = {name for text in texts for name in declaration.findall(text)}
    registered = *core.get_all_op_names(), *core._get_all_register_op_kernels()
    return {*in_pir, *registered, *TRANSLATORS}  # the bridge has its own names for a few


if __name__ == "__main__":
    names = " ".join(sorted({forward_op(name) for name in op_names()}))
    Path(paddle_ops.__file__).write_text(TEMPLATE.format(textwrap.fill(names, 100)), "utf-8")
