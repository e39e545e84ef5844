"""One interface to the devices that the conformance tests run on."""

import numpy as np

from convtune import backends
from convtune.backends.cuda.cudnn.models import MODELS
from convtune.backends.cuda.system import Gpus
from convtune.core.strides import is_dense
from tests.emulation.cublas import EmulatedCublas
from tests.emulation.cudnn import EmulatedCudnn
from tests.emulation.cufft import EmulatedCufft
from tests.emulation.memory import DeviceArray
from tests.emulation.runtime import EmulatedRuntime


class Cpu:
    name = "cpu"
    array_type = np.ndarray

    @property
    def backend(self):
        return backends.by_name(self.name)

    def array(self, values):
        """Return a new, C-contiguous array on the device."""
        return np.array(values, order="C")

    def host(self, array):
        assert isinstance(array, self.array_type)
        return np.array(array)

    def broadcast_to(self, array, shape):
        return np.broadcast_to(array, shape)

    def contiguous(self, array):
        return is_dense(array.shape, array.strides, array.dtype.itemsize)

    def in_order(self, values, order):
        """Return an array with the axes of ``values``, channels-last in memory for NHWC."""
        if order == "NCHW":
            return self.array(values)
        rank = values.ndim
        return self.array(np.moveaxis(values, 1, -1)).transpose(0, rank - 1, *range(1, rank - 1))

    def misaligned(self, values):
        """Return an array that starts one element into its buffer."""
        return self.array(np.concatenate([values.ravel()[:1], values.ravel()]))[1:].reshape(
            values.shape
        )


class Emulated(Cpu):
    name = "cuda:0"
    array_type = DeviceArray

    def __init__(self, *models, compiled=False):
        self.runtime = EmulatedRuntime([MODELS[model] for model in models])
        self.cudnn = EmulatedCudnn(self.runtime, compiled)
        self.cublas = EmulatedCublas(self.runtime)
        self.cufft = EmulatedCufft(self.runtime)
        self.memory = self.runtime.memory
        self.gpus = Gpus(self.runtime, self.cudnn, self.cublas, self.cufft)

    def install(self):
        """Make these the GPUs of a process that no test's fixture will clean up."""
        backends._gpus = self.gpus

    def array(self, values):
        return self.runtime.upload(np.asarray(values))

    def host(self, array):
        return array.values.copy()

    def broadcast_to(self, array, shape):
        return DeviceArray(np.broadcast_to(array.values, shape), array.device)


class Real(Cpu):
    name = "cuda:0"

    def __init__(self):
        import cupy

        self.cupy, self.array_type = cupy, cupy.ndarray

    def array(self, values):
        return self.backend.upload(np.array(values, order="C"))

    def host(self, array):
        assert isinstance(array, self.array_type)
        return self.backend.download(array)

    def broadcast_to(self, array, shape):
        return self.cupy.broadcast_to(array, shape)
