"""Your own student: gated convolutions (Dauphin et al. 2017) in place of the residual blocks.

python main.py with network=examples/own_student.py:GatedStudent custom.reach=3
python main.py extract with network=examples/own_student.py:GatedStudent checkpoint=1 out=features
"""

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.api import Settings, Student


class GateSettings(Settings):
    reach: PositiveInt = 2  # positions that a convolution sees on either side


class GatedConvolutions(nn.Module):
    def __init__(self, width: int, layers: int, reach: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, 2 * width, 2 * reach + 1, padding=reach) for _ in range(layers)
        )

    def forward(self, x: Tensor, padding_mask: Tensor) -> Tensor:
        """`x` is `[batch, positions, width]`. The mask keeps a batch's padding from reaching the speech."""
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            by_channel = (norm(x) * padding_mask).transpose(1, 2)
            x = x + F.glu(convolution(by_channel), dim=1).transpose(1, 2)
        return x


class GatedStudent(Student):
    custom = GateSettings()

    def make_body(self, settings) -> nn.Module:
        return GatedConvolutions(settings.width, settings.layers, self.custom.reach)
