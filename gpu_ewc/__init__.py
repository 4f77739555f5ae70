"""Elastic Weight Consolidation on fused CPU and CUDA kernels."""

from gpu_ewc.consolidation import ElasticWeightConsolidation
from gpu_ewc.drift import ContinualStrategy, DriftSignal
from gpu_ewc.monitor import DriftMonitor
from gpu_ewc.report import LayerReport
from gpu_ewc.streaming import StreamingEWC

__version__ = "0.1.0"
__all__ = [
    "ContinualStrategy",
    "DriftMonitor",
    "DriftSignal",
    "ElasticWeightConsolidation",
    "LayerReport",
    "StreamingEWC",
]
