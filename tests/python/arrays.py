"""Each framework's arrays, from NumPy's and back."""

import ml_dtypes
import numpy as np
import torch

BF16 = np.dtype(ml_dtypes.bfloat16)
SMALL_SHAPES = [(4, 64), (16, 512), (32, 1024), (128, 2048), (256, 4096)]


class NumPy:
    writable = True

    def __init__(self, device):
        self.device = device

    def to(self, x):
        return x.copy(order="K")

    def back(self, x):
        assert type(x) is np.ndarray
        return x


class Torch(NumPy):
    def to(self, x):
        if x.dtype == BF16:
            return self.to(x.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(x.copy(order="K")).to(self.device)

    def back(self, x):
        assert x.device.type == self.device
        if x.dtype == torch.bfloat16:
            return self.back(x.detach().view(torch.int16)).view(BF16)
        return x.detach().cpu().numpy()


class Jax(NumPy):
    writable = False

    def to(self, x):
        import jax

        jax.config.update("jax_enable_x64", True)
        return jax.device_put(x, jax.devices(self.device)[0])

    def back(self, x):
        import jax

        assert x.devices() == {jax.devices(self.device)[0]}
        return np.asarray(x)


class CuPy(NumPy):
    def to(self, x):
        import cupy

        return cupy.asarray(x.view(np.uint16)).view(BF16) if x.dtype == BF16 else cupy.asarray(x)

    def back(self, x):
        return x.view(np.uint16).get().view(BF16) if x.dtype == BF16 else x.get()
