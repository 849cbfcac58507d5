"""The multi-attentional network and its loss, written plainly. Tests use it as their oracle too.

It copies one of our networks, puts torch's stock layers in place of ours, and shares only AGDA.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepfake import agda
from deepfake.model import MultiAttentionNetwork, SqueezeExcite


class PlainNetwork(nn.Module):
    def __init__(self, ours: MultiAttentionNetwork) -> None:
        super().__init__()
        self.net = copy.deepcopy(ours)
        for parameter in self.net.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        for path, layer in reversed(list(self.net.named_modules())):
            if isinstance(layer, nn.Conv2d) and type(layer) is not nn.Conv2d:
                self.net.set_submodule(path, _stock_convolution(layer))
            elif isinstance(layer, SqueezeExcite):
                self.net.set_submodule(path, _PlainSqueezeExcite(layer))
        self.centres: Tensor = nn.Buffer(ours.independence.centres.clone())

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the attention maps and the regional features."""
        net, outputs, x = self.net, {}, images
        for name, stage in net.backbone.named_children():
            outputs[name] = x = stage(x)
        shallow, deep, final = (outputs[name] for name in net.taps)

        layers = net.attention
        attention = F.elu(layers.norm2(layers.conv2(layers.norm1(layers.conv1(deep)).relu()))) + 1
        attention = attention * F.interpolate(layers.border_mask, attention.shape[2:])
        batch, maps = attention.shape[:2]

        x = net.texture.extract(shallow)
        means = F.adaptive_avg_pool2d(x, (attention.shape[2], attention.shape[3]))
        x = x - F.interpolate(means, x.shape[2:])
        grouped = (batch, maps, -1, *x.shape[2:])
        x = (x[:, None] * _resize(attention.detach(), x).tanh()[:, :, None]).flatten(1, 2)
        x = net.texture.first(x)
        for layer in net.texture.dense:
            x = torch.cat([x.reshape(grouped), layer(x).reshape(grouped)], dim=2).flatten(1, 2)
        x = net.texture.norm(net.texture.merge(x)).relu()
        texture = torch.einsum("bmhw,bmnhw->bmn", _resize(attention, x), x.reshape(grouped))

        kept = F.dropout(images.new_ones(batch, maps, 1), net.map_dropout, net.training)
        texture = net.project_texture((F.normalize(texture, dim=2) * kept).flatten(1))
        weights = _resize((attention * kept[..., None]).sum(1, keepdim=True), final) + 1e-8
        overall = net.project_global((final * weights).sum((2, 3)) / weights.sum((2, 3)))

        deviation = means.std((2, 3), keepdim=True) + 1e-8
        means = (means - means.mean((2, 3), keepdim=True)) / deviation
        regional = F.normalize(torch.einsum("bmhw,bnhw->bmn", attention, means), dim=2)
        return net.classifier(torch.cat([texture, overall], dim=1)), attention, regional

    def independence(self, regional: Tensor, labels: Tensor, alpha: float = 0.05) -> Tensor:
        real = (labels == 0).float()[:, None, None]
        centres = self.centres + alpha * ((regional - self.centres) * real).mean(0)
        self.centres = centres.detach()
        margins = torch.where(labels == 0, 0.2, -0.8)
        loss = F.relu((regional - centres).norm(dim=(1, 2)) * margins.sign() - margins).mean()
        for j in range(len(centres)):
            for k in range(j + 1, len(centres)):
                loss = (
                    loss + F.relu(0.8 - torch.dist(centres[j], centres[k])) / len(centres) / alpha
                )
        return loss

    def loss_terms(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits, attention, regional = self(images)
        independence = self.independence(regional, labels)
        degraded, drawn = agda.augment(images, attention, "soft")
        degraded_logits, _, degraded_regional = self(degraded)
        self.independence(degraded_regional, labels)
        others = drawn[:, None] != torch.arange(attention.shape[1], device=drawn.device)
        return {
            "class_loss": F.cross_entropy(logits, labels),
            "independence_loss": independence,
            "augmented_loss": F.cross_entropy(degraded_logits, labels),
            "match_loss": ((degraded_regional - regional).norm(dim=2) * others).mean(),
        }


def _resize(maps: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(maps, like.shape[2:], mode="bilinear", align_corners=True)


class _PlainSqueezeExcite(nn.Module):
    def __init__(self, ours: SqueezeExcite) -> None:
        super().__init__()
        self.gate = nn.Sequential(ours.conv_reduce, nn.SiLU(), ours.conv_expand, nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gate(features.mean((2, 3), keepdim=True))


def _stock_convolution(layer: nn.Conv2d) -> nn.Module:
    size, stride = layer.kernel_size[0], layer.stride[0]
    padding = size // 2 if stride == 1 else 0
    conv = nn.Conv2d(layer.in_channels, layer.out_channels, size, stride, padding, 1, layer.groups)
    conv.weight, conv.bias = layer.weight, layer.bias
    if stride == 1:
        return conv
    return nn.Sequential(nn.ZeroPad2d((size // 2 - 1, size // 2, size // 2 - 1, size // 2)), conv)
