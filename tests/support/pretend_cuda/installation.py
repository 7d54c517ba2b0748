"""Put the pretend device into a torch that has just been imported."""

from . import collectives, cuda_module, dispatch, precision, tensor_methods


def install():
    cuda_module.install()
    precision.install()
    tensor_methods.install()
    collectives.install()
    dispatch.install()
