"""A backend for `wholeop check --command`: python run_with_iree.py MODULE INPUTS RESULTS"""

import sys

import iree.compiler
import iree.runtime
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

module, inputs, results = sys.argv[1:]
program = iree.compiler.compile_file(
    module,
    input_type="stablehlo",
    target_backends=["llvm-cpu"],
    extra_args=["--iree-llvmcpu-target-cpu=generic"],
)
main = iree.runtime.load_vm_flatbuffer(program, driver="local-sync").main

tensors = load_file(inputs)
found = main(*(tensors[str(place)] for place in range(len(tensors))))
found = found if isinstance(found, tuple | list) else [found]
save_file({str(place): np.array(x.to_host()) for place, x in enumerate(found)}, results)
