"""Approximate orthogonalisation by Newton-Schulz iteration, as in the Muon optimiser."""

import math

import torch
from torch import Tensor

# Each step maps a singular value s to a·s + b·s³ + c·s⁵, the quintic closest to 1 over the range
# that the step before leaves. Together they take [0.01, 1] to within 0.28 of 1.
QUINTICS = ((7.9424, -22.2873, 15.8239), (3.6316, -2.6919, 0.5248), (2.672, -1.9698, 0.445))
# The cost grows with the square of the shorter side, so tall matrices are cut into blocks.
BLOCK_ROWS = 128


def block_rows(rows: int) -> int:
    return BLOCK_ROWS if rows % BLOCK_ROWS == 0 else rows


def orthogonalised(matrix: Tensor, epsilon: float) -> Tensor:
    """`matrix` [R, C] with its singular values evened out, so that its entries have RMS near 1.

    Directions below a hundredth of the matrix's norm stay smaller.
    """
    rows, columns = matrix.shape
    blocks = matrix.view(-1, block_rows(rows), columns)
    tall = blocks.shape[1] > columns
    x = blocks.mT if tall else blocks
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).add_(epsilon)
    for step, (a, b, c) in enumerate(QUINTICS, 1):
        gain = math.sqrt(x.shape[2]) if step == len(QUINTICS) else 1
        gram = torch.bmm(x, x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a * gain, alpha=gain)
    return (x.mT if tall else x).reshape(rows, columns)
