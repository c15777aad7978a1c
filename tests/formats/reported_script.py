"""The stored report is of this script, with FLAGS_bridge_deny=tanh and a profile."""

import numpy as np
import paddle

rows = np.ones((64, 256), "float32")

main = paddle.static.Program()
paddle.enable_static()
with paddle.static.program_guard(main):
    x = paddle.static.data("x", [-1, 256])
    total = paddle.tanh(paddle.matmul(x.exp(), x * 2, transpose_y=True)).sum()
executor = paddle.static.Executor()
for _ in range(3):
    executor.run(main, {"x": rows}, [total])
paddle.disable_static()

model = paddle.nn.Sequential(paddle.nn.Linear(256, 256), paddle.nn.ReLU())
for _ in range(5):
    float(model(paddle.to_tensor(rows)).mean())
