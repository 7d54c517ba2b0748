"""A job once everything about it is decided: what is trained, on what, and how."""

from ckptlaunch.spec.layout import Layout
from ckptlaunch.spec.mesh import Mesh
from ckptlaunch.spec.resolved import Overrides, Spec
from ckptlaunch.spec.training import Training

__all__ = ["Layout", "Mesh", "Overrides", "Spec", "Training"]
