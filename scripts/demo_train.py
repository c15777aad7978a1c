"""Trains a small convolutional network on scikit-learn's handwritten digits."""

import json
import warnings

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

EPOCHS, BATCH = 5, 64


def convolution(inputs: int, outputs: int) -> nn.Layer:
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(outputs),
        nn.ReLU(),
    )


class Network(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(1, 32)
        self.residual = nn.Sequential(convolution(32, 32), convolution(32, 32))
        self.top = nn.Sequential(nn.MaxPool2D(2), convolution(32, 64))
        self.head = nn.Linear(64 * 4 * 4, 10)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        x = self.stem(images)
        return self.head(self.top(x + self.residual(x)).flatten(1))


def main() -> None:
    warnings.filterwarnings("ignore", "When training, we now always track")
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(
        images, digits.target, test_size=len(images) - 21 * BATCH, random_state=0
    )
    shuffler = np.random.default_rng(0)
    batches = np.concatenate([shuffler.permutation(len(train_x)) for _ in range(EPOCHS)])

    paddle.seed(0)
    network = Network()
    optimizer = paddle.optimizer.Adam(1e-3, parameters=network.parameters())
    for batch in (progress := tqdm(batches.reshape(-1, BATCH), unit="step")):
        x, y = paddle.to_tensor(train_x[batch]), paddle.to_tensor(train_y[batch])
        loss = nn.functional.cross_entropy(network(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        progress.set_postfix(loss=f"{float(loss):.4f}", refresh=False)

    network.eval()
    with paddle.no_grad():
        predictions = network(paddle.to_tensor(test_x)).argmax(1).numpy()
    print(json.dumps({"accuracy": round(float(np.mean(predictions == test_y)), 3)}))


if __name__ == "__main__":
    main()
