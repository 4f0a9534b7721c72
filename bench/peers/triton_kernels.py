"""What a Triton user would write for each problem."""

import triton
import triton.language as tl


@triton.jit
def softmax_row(
    x: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
    LOG: tl.constexpr,
) -> None:
    """A row a block. With dy, this is the backward of a plain softmax."""
    start, i = tl.program_id(0).to(tl.int64) * n, tl.arange(0, BLOCK)
    if dy is None:
        d = tl.load(x + start + i, i < n, float("-inf")).to(tl.float32)
        d -= tl.max(d, 0)
        e = tl.exp(d)
        result = d - tl.log(tl.sum(e, 0)) if LOG else e / tl.sum(e, 0)
    else:
        y = tl.load(x + start + i, i < n, 0).to(tl.float32)
        gradient = tl.load(dy + start + i, i < n, 0).to(tl.float32)
        result = y * (gradient - tl.sum(y * gradient, 0))
    tl.store(out + start + i, result, i < n)


@triton.jit
def softmax_columns(
    x: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A block holds WIDTH whole columns of a matrix of ROWS by n. HEIGHT is a power of two."""
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    row = tl.arange(0, HEIGHT)[:, None]
    at, live = row * n + column, column < n
    if ROWS < HEIGHT:
        live = live & (row < ROWS)
    values = tl.load(x + at, live, float("-inf")).to(tl.float32)
    e = tl.exp(values - tl.max(values, 0)[None, :])
    tl.store(out + at, e / tl.sum(e, 0)[None, :], live)


@triton.jit
def scaled_dot(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    b_row_stride: tl.tensor,
    b_k_stride: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """BN divides n, and BK divides k. Blocks go down eight tiles of C before they move across."""
    A_PACK: tl.constexpr = 2 if A == "e2m1" else 1
    B_PACK: tl.constexpr = 2 if B == "e2m1" else 1
    down, across = tl.swizzle2d(
        tl.program_id(0) // (n // BN), tl.program_id(0) % (n // BN), tl.cdiv(m, BM), n // BN, 8
    )
    rows, columns = down * BM + tl.arange(0, BM), across * BN + tl.arange(0, BN)
    a += (rows % m)[:, None] * (k // A_PACK) + tl.arange(0, BK // A_PACK)[None, :]
    b += columns[None, :] * b_row_stride + tl.arange(0, BK // B_PACK)[:, None] * b_k_stride
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(k // BK):
        blocks = step * (BK // 32) + tl.arange(0, BK // 32)[None, :]
        right = tl.load(b_scales + columns[:, None] * (k // 32) + blocks)
        if a_scales is None:
            total = tl.dot_scaled(tl.load(a), None, A, tl.load(b), right, B, total)
        else:
            left = tl.load(a_scales + (rows % m)[:, None] * (k // 32) + blocks)
            total = tl.dot_scaled(tl.load(a), left, A, tl.load(b), right, B, total)
        a += BK // A_PACK
        b += BK // B_PACK * b_k_stride
    tl.store(c + rows[:, None] * n + columns[None, :], total, rows[:, None] < m)


@triton.jit
def decode(
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """To bf16, in the same layout. A program takes 128 blocks of 32, and `blocks` is per row."""
    index = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    live = index < blocks * rows
    if TRANSPOSED:
        at = (index // rows * 32 + tl.arange(0, 32)[None, :]) * rows + index % rows
        scale = tl.load(scales + index % rows * blocks + index // rows, live)
    else:
        at = index * 32 + tl.arange(0, 32)[None, :]
        scale = tl.load(scales + index, live)
    if FORMAT == "e2m1":
        pairs = tl.load(data + index * 16 + tl.arange(0, 16)[None, :], live).to(tl.uint16)
        codes = tl.interleave(pairs & 15, pairs >> 4)
        halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384
    elif FORMAT == "e4m3":
        values = tl.load(data + at, live).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        values = tl.load(data + at, live).to(tl.float8e5, bitcast=True).to(tl.float32)
    tl.store(out + at, values * (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True), live)


@triton.jit
def read(words: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Reads every word. The store keeps the loads alive, and would change nothing."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(words + i) if tl.program_id(0) < n // BLOCK else tl.load(words + i, i < n, 0)
    if tl.max(own, 0) == 0x7FFF_FFF3:
        tl.store(words + i, own, i < n)
