import numpy as np
import pytest
import torch

import softdot


def test_sentences_of_the_c_library(kind):
    x = kind.to(np.zeros((4, 64), np.float32))
    with pytest.raises(ValueError, match="axis is 2, but x has rank 2"):
        softdot.softmax(x, 2)
    with pytest.raises(ValueError, match="axis is"):
        softdot.softmax(x, 2**70)
    with pytest.raises(ValueError, match="scale is -1, but must be finite and positive"):
        softdot.log_softmax(x, scale=-1)
    with pytest.raises(TypeError, match="dtype is f16, but must be f32"):
        softdot.sharded.backward_stats(x, kind.to(np.zeros((4, 64), np.float16)))
    with pytest.raises(ValueError, match=r"dy has shape \[4, 63\]"):
        softdot.softmax_backward(x, x[:, 1:])
    with pytest.raises(ValueError, match="a has K = 64, but b has K = 63"):
        softdot.scaled_dot(x, x[:, 1:])
    with pytest.raises(ValueError, match="window"):
        softdot.softmax(x, window=2)
    with pytest.raises(ValueError, match="rank is 0"):
        softdot.quantize(kind.to(np.zeros((), np.float32)), "e4m3")


def test_arguments_that_python_checks(kind):
    x = kind.to(np.zeros((4, 64), np.float32))
    q = softdot.quantize(x, "e2m1")
    with pytest.raises(TypeError, match="int32, but must be one of float32"):
        softdot.softmax(kind.to(np.zeros(3, np.int32)))
    with pytest.raises(TypeError, match="integer"):
        softdot.softmax(x, 1.5)
    with pytest.raises(ValueError, match="format is 'fp4'"):
        softdot.quantize(x, "fp4")
    with pytest.raises(ValueError, match="rounding is 'up'"):
        softdot.quantize(x, "e2m1", "up")
    with pytest.raises(ValueError, match="precision is 'rough'"):
        softdot.scaled_dot(q, q, precision="rough")
    with pytest.raises(TypeError, match="must be uint8"):
        softdot.MXTensor(x, q.scales, "e2m1")
    with pytest.raises(ValueError, match=r"scales has shape \(4, 1\)"):
        softdot.MXTensor(q.data, q.scales[:, 1:], "e2m1")
    with pytest.raises(ValueError, match=r"data has shape \(4, 32\)"):
        softdot.MXTensor(q.data, q.scales, "e2m1", k=65)


def test_arrays_that_cannot_be_used():
    x = np.ones((2, 8), np.float32)
    with pytest.raises(TypeError, match="x is a dict"):
        softdot.softmax({})
    with pytest.raises(TypeError, match="b is a PyTorch array, but the first is a NumPy array"):
        softdot.scaled_dot(x, torch.ones(2, 8))
    with pytest.raises(TypeError, match=">f4"):
        softdot.softmax(x.astype(">f4"))
    with pytest.raises(TypeError, match="mask"):
        softdot.softmax(np.ma.array(x))
    with pytest.raises(ValueError, match="stride of 5 bytes"):
        softdot.softmax(x[0, :3], out=np.zeros(3, "f4,u1")["f0"])
    with pytest.raises(ValueError, match="9 axes"):
        softdot.softmax(np.zeros((1,) * 9))
    with pytest.raises(ValueError, match="read-only"):
        softdot.softmax(x, out=np.broadcast_to(x, x.shape))
    with pytest.raises(TypeError, match="out has dtype"):
        softdot.softmax(x, dtype=np.float64, out=x)
    with pytest.raises(ValueError, match="overlaps"):
        softdot.softmax(x[:, 1:], out=x[:, :-1])
    assert (x == 1).all()


def test_mixed_devices(gpu):
    with pytest.raises(ValueError, match="one device"):
        softdot.softmax(torch.ones(3, device="cuda"), out=torch.ones(3))
