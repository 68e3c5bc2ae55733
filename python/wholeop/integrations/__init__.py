"""Makes other libraries work with the device, without importing them.

Importing one of these modules declares its patches, which apply once their library is imported.
"""

from wholeop.integrations import (  # noqa: F401
    accelerate_checks,
    cuda_backward,
    distributed_checkpoint,
    dynamo,
    gpu_paths,
    hub_kernels,
    layers,
    lightning_choices,
    loader_workers,
    safetensors_loading,
    saving,
    transformers_pipelines,
    transformers_trainer,
)
