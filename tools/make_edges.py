"""Trains the packaged network of model/edges.py on random scenes: python tools/make_edges.py"""

import argparse

import cv2
import numpy as np
import torch
from random_scenes import SIDE, as_a_head_sees, scene
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.learning.muon import orthogonalised
from lifelong_depth_ros.model import edges
from lifelong_depth_ros.sensors.rectify import resize

GRID, WIDTH, BATCH = (SIDE // 4,) * 2, 24, 4
RATE = 5e-3
SCORED = np.s_[..., 1::3, 1::3]  # the same pixels when mirrored
SAME_SURFACE = 0.04  # an error in log depth beyond which a pixel is simply on the wrong surface


class Upsampler(nn.Module):
    """model/edges.py again, with gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(edges.FEATURES, WIDTH, 2, 2, bias=False)
        self.convolutions = nn.ModuleList(
            nn.Conv2d(WIDTH, WIDTH, 3, padding=gap, dilation=gap) for gap in edges.DILATIONS
        )
        self.mixes = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 1, bias=False) for _ in edges.DILATIONS)
        self.last = nn.Conv2d(WIDTH, 16, 1)
        self.last.weight.data *= 0.3
        self.last.bias.data = torch.tensor([0, 0.3, 0.3, 0]).repeat_interleave(4)
        self.flows = nn.ParameterDict(
            {str(key): torch.zeros(len(steps), 3, 1) for key, steps in edges.VOTE_STEPS.items()}
        )

    def tables(self, fineness: int) -> Tensor:
        """The share that flows between two pixels, for each contrast. Over a half would ring."""
        most, reach, power = (3 * self.flows[str(fineness)]).unbind(1)
        contrast = (torch.arange(256) + 0.5) / 16 / reach.exp()
        return 0.5 * (most + 1).sigmoid() / (1 + contrast ** (2 * power.exp()))

    def spread(self, values: Tensor, images: Array, step: int, table: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(
            [((0, 0, 0, step), (0, 0, step, 0)), ((0, step), (step, 0))]
        ):
            ahead, length = axis + 2, values.shape[axis + 2] - step
            change = values.narrow(ahead, step, length) - values.narrow(ahead, 0, length)
            contrast = _contrast(images, step, axis)
            flow = table.index_select(0, contrast.flatten()).view_as(change) * change
            values = values + functional.pad(flow, before) - functional.pad(flow, after)
        return values

    def forward(self, maps: Array, images: Array) -> tuple[Tensor, Tensor, Tensor]:
        # Looser limits than at run time, or the network learns to lean on them.
        limited = np.array([edges.smoothed(one, 9, 0.02) for one in maps])
        log_depth, low, high = torch.from_numpy(limited).split(1, 1)
        found = [edges.guides(image, GRID) for image in images]
        guides = {key: np.stack([one[key] for one in found]) for key in found[0]}
        cells = np.stack(list(map(edges.features, log_depth[:, 0].numpy(), guides[1])))
        state = self.first(torch.from_numpy(cells).permute(0, 3, 1, 2))
        for convolution, mix in zip(self.convolutions, self.mixes, strict=True):
            state = state + mix(convolution(state).relu())
        shift, nearer, farther, votes = functional.pixel_shuffle(self.last(state), 2).split(1, 1)
        near, far = (
            _enlarged(_blurred((log_depth + offset / edges.DEPTH_GAIN).clamp(low, high)), 4)
            for offset in (shift - nearer.relu(), shift + farther.relu())
        )
        votes = votes.tanh()
        for fineness, steps in edges.VOTE_STEPS.items():
            votes = _enlarged(votes.contiguous())
            for step, table in zip(steps, self.tables(fineness), strict=True):
                votes = self.spread(votes, guides[fineness], step, table)
        return near, far, 12 * votes

    def packaged(self) -> dict[str, Tensor]:
        kernels = torch.stack([layer.weight for layer in self.convolutions])
        tensors = {
            "first": self.first.weight.permute(2, 3, 1, 0).flatten(0, 2),
            "kernels": kernels.permute(0, 3, 4, 2, 1).flatten(2, 3),
            "biases": torch.stack([layer.bias for layer in self.convolutions]),
            "mixes": torch.stack([layer.weight.flatten(1).T for layer in self.mixes]),
            "last": self.last.weight.flatten(1).T,
            "last_bias": self.last.bias,
            **{f"flow{fineness}": self.tables(fineness) for fineness in edges.VOTE_STEPS},
        }
        return {name: tensor.detach().contiguous() for name, tensor in tensors.items()}


def _contrast(images: Array, step: int, axis: int) -> Tensor:
    found = np.stack([edges.contrast(image, step, axis) for image in images])
    return torch.from_numpy(found[:, None]).long()


def _enlarged(maps: Tensor, times: int = 2) -> Tensor:
    return functional.interpolate(maps, scale_factor=times, mode="bilinear")


def _blurred(maps: Tensor) -> Tensor:
    padded = functional.pad(maps, (1, 1, 1, 1), "replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, 2, 1), 2, 1)


def _loss(near: Tensor, far: Tensor, votes: Tensor, truth: Tensor, strictness: float) -> Tensor:
    """A mixture's likelihood finds the two layers; the expected error then ends its hedging."""
    near, far, is_near = near[SCORED], far[SCORED], votes[SCORED].sigmoid()
    truth, near_side, far_side, on_edge = truth.float().split(1, 1)

    def error(difference: Tensor) -> Tensor:
        return 1 + (difference / SAME_SURFACE) ** 2

    # Both layers reach across an edge, so that a misplaced one is still a whole step.
    step = error(far - near - (far_side - near_side)).log() * on_edge
    step = step + 0.5 * (far - near) * (1 - on_edge)  # elsewhere a gap would let texture in
    near, far = error(near - truth), error(far - truth)
    mixture = -(is_near / near + (1 - is_near) / far).log()
    expected = is_near * near.log() + (1 - is_near) * far.log()
    return (mixture.lerp(expected, strictness) * (1 + on_edge) + step).mean()


def example(
    random: np.random.Generator, image: Array, log_depth: Array, empty: Array
) -> tuple[Array, Array, Array]:
    """The image, the head's map, and the truth with the two sides of each of its edges."""
    seen, truth = as_a_head_sees(random, log_depth, empty)
    around = np.ones((5, 5), np.uint8)
    on_edge = cv2.dilate(np.abs(cv2.Laplacian(log_depth, -1)), around[1:-1, 1:-1]) > 0.06
    sides = cv2.erode(truth, around), cv2.dilate(truth, around)
    return image, resize(seen, GRID), np.stack([truth, *sides, on_edge])[SCORED].copy()


def train(examples: list[tuple[Array, Array, Array]], steps: int) -> Upsampler:
    torch.manual_seed(0)
    random, model = np.random.default_rng(0), Upsampler()
    hidden = [layer.weight for layer in (*model.convolutions, *model.mixes, model.first)]
    momenta = [torch.zeros_like(weight) for weight in hidden]
    adam = torch.optim.Adam(p for p in model.parameters() if all(p is not w for w in hidden))
    for step in trange(steps, disable=None):
        chosen = [examples[index] for index in random.integers(len(examples), size=BATCH)]
        images, seen, truth = map(np.stack, zip(*chosen, strict=True))
        if random.random() < 0.5:
            images, seen, truth = images[:, :, ::-1], seen[..., ::-1], truth[..., ::-1]
        layers = model(seen.copy(), images.copy())
        model.zero_grad()
        _loss(*layers, torch.tensor(truth.copy()), min(0.6, 2 * step / steps)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.param_groups[0]["lr"] = rate = RATE * min(step / 50, 1 - step / steps)
        adam.step()
        for weight, momentum in zip(hidden, momenta, strict=True):  # Muon
            direction = orthogonalised(momentum.lerp_(weight.grad, 0.07).flatten(1))
            weight.data.mul_(1 - 0.05 * rate).sub_(direction.view_as(weight), alpha=3 * rate)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=2500)
    parser.add_argument("--steps", type=int, default=4000)
    options, random = parser.parse_args(), np.random.default_rng(0)
    faults = np.random.default_rng(1)
    examples = [example(faults, *scene(random)) for _ in trange(options.scenes, disable=None)]
    save_file(train(examples, options.steps).packaged(), edges.WEIGHTS)


if __name__ == "__main__":
    main()
