"""Defines PyTorch twins of the training models, with the same layers and parameter counts."""

from torch import nn
from workloads import CLASSES, VOCABULARY


def conv_bn(cin, cout, kernel, stride=1, groups=1, act=nn.ReLU):
    conv = nn.Conv2d(cin, cout, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(cout), act(inplace=True))


class Sum(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        inner = max(8, (width // 4 + 4) // 8 * 8)
        inner += 8 if inner < 0.9 * (width // 4) else 0
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(width, inner, 1),
            nn.ReLU(),
            nn.Conv2d(inner, width, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x):
        return x * self.gate(x)


def resnet50():
    layers, cin = [conv_bn(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for index in range(blocks):
            step, cout = stride if index == 0 else 1, 4 * width
            body = nn.Sequential(
                conv_bn(cin, width, 1),
                conv_bn(width, width, 3, step),
                conv_bn(width, cout, 1, act=nn.Identity),
            )
            shortcut = conv_bn(cin, cout, 1, step, act=nn.Identity) if index == 0 else nn.Identity()
            layers += [Sum(body, shortcut), nn.ReLU(inplace=True)]
            cin = cout
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(cin, CLASSES))


def mobilenet_v3():
    relu, swish = nn.ReLU, nn.Hardswish
    blocks = (  # kernel, expanded, out, squeeze-excite, activation, stride
        (3, 16, 16, 0, relu, 1),
        (3, 64, 24, 0, relu, 2),
        (3, 72, 24, 0, relu, 1),
        (5, 72, 40, 1, relu, 2),
        (5, 120, 40, 1, relu, 1),
        (5, 120, 40, 1, relu, 1),
        (3, 240, 80, 0, swish, 2),
        (3, 200, 80, 0, swish, 1),
        (3, 184, 80, 0, swish, 1),
        (3, 184, 80, 0, swish, 1),
        (3, 480, 112, 1, swish, 1),
        (3, 672, 112, 1, swish, 1),
        (5, 672, 160, 1, swish, 2),
        (5, 960, 160, 1, swish, 1),
        (5, 960, 160, 1, swish, 1),
    )
    layers, cin = [conv_bn(3, 16, 3, 2, act=swish)], 16
    for kernel, wide, cout, excite, act, stride in blocks:
        body = nn.Sequential(
            *([conv_bn(cin, wide, 1, act=act)] if wide != cin else []),
            conv_bn(wide, wide, kernel, stride, wide, act),
            *([SqueezeExcite(wide)] if excite else []),
            conv_bn(wide, cout, 1, act=nn.Identity),
        )
        layers.append(Sum(body, nn.Identity()) if stride == 1 and cin == cout else body)
        cin = cout
    return nn.Sequential(
        *layers,
        conv_bn(cin, 960, 1, act=swish),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(960, 1280),
        swish(),
        nn.Dropout(0.2),
        nn.Linear(1280, CLASSES),
    )


class Sequence(nn.Module):
    def __init__(self, embedding, body, width):
        super().__init__()
        self.embed, self.body = nn.Embedding(VOCABULARY, embedding), body
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x):
        out = self.body(self.embed(x))
        return self.head((out[0] if isinstance(out, tuple) else out).mean(1))


MODELS = {
    "mlp": lambda: nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, CLASSES)
    ),
    "lenet": lambda: nn.Sequential(
        nn.Conv2d(1, 6, 3, 1, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(400, 120),
        nn.Linear(120, 84),
        nn.Linear(84, CLASSES),
    ),
    "resnet50": resnet50,
    "mobilenet_v3": mobilenet_v3,
    "encoder": lambda: Sequence(
        256,
        nn.TransformerEncoder(
            nn.TransformerEncoderLayer(256, 4, 1024, 0.1, "gelu", batch_first=True), 4
        ),
        256,
    ),
    "lstm": lambda: Sequence(128, nn.LSTM(128, 256, 2, batch_first=True), 256),
}
