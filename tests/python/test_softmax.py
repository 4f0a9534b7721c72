import numpy as np
import pytest
from arrays import BF16, SMALL_SHAPES
from reference import check_backward, check_softmax

import softdot


@pytest.mark.parametrize("shape", SMALL_SHAPES)
def test_defaults(kind, rng, shape):
    x = rng.normal(0, 3, shape).astype(np.float32)
    check_softmax(kind.back(softdot.softmax(kind.to(x))), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, np.float64])
@pytest.mark.parametrize(("axis", "log"), [(0, False), (1, True), (-1, False), (2, True)])
def test_types_and_axes(kind, rng, dtype, axis, log):
    x, dy = rng.normal(0, 3, (2, 5, 33, 70)).astype(dtype)
    y = (softdot.log_softmax if log else softdot.softmax)(kind.to(x), axis, scale=0.3)
    dx = softdot.softmax_backward(y, kind.to(dy), axis, scale=0.3, log=log)
    assert kind.back(y).dtype == kind.back(dx).dtype == dtype
    check_softmax(kind.back(y), x, axis, 0.3, log)
    check_backward(kind.back(dx), kind.back(y), dy, axis, 0.3, log)


def test_widening(kind, rng):
    x = rng.normal(0, 3, (7, 300)).astype(BF16)
    y = kind.back(softdot.softmax(kind.to(x), dtype="float32"))
    assert y.dtype == np.float32
    check_softmax(y, x)


def test_views(kind, rng):
    x = rng.normal(0, 3, (40, 90)).astype(np.float32)
    check_softmax(kind.back(softdot.softmax(kind.to(x).T[1::2, 3:])), x.T[1::2, 3:])


def test_reversed_and_broadcast_views(rng):
    x = np.broadcast_to(rng.normal(size=50)[::-1], (3, 50))
    check_softmax(softdot.softmax(x), x)


def test_empty(kind):
    assert softdot.softmax(kind.to(np.zeros((4, 0), np.float32))).shape == (4, 0)


def test_out_is_written_in_place(kind, rng):
    x = rng.normal(0, 3, (6, 100)).astype(np.float32)
    whole = kind.to(x)
    left, right = whole[:, :50], whole[:, 50:]
    if not kind.writable:
        with pytest.raises(TypeError, match="cannot be written"):
            softdot.softmax(left, out=right)
        return
    assert softdot.log_softmax(left, out=right) is right
    assert softdot.softmax(left, out=left) is left
    check_softmax(kind.back(whole)[:, :50], x[:, :50])
    check_softmax(kind.back(whole)[:, 50:], x[:, :50], log=True)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_bad_float64_line_changes_no_bit_of_its_neighbours(rng, axis, log):
    x, dy = rng.normal(size=(2, 40, 40))
    y = (softdot.log_softmax if log else softdot.softmax)(x, axis)
    expected = softdot.softmax_backward(y, dy, axis, log=log)
    dy[3, 3] = np.nan
    expected.swapaxes(axis, 1)[3] = np.nan
    np.testing.assert_array_equal(softdot.softmax_backward(y, dy, axis, log=log), expected)
