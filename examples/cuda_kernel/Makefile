# Builds libsoftcap.so for the wholeop that $(PYTHON) has installed.

PYTHON ?= python3
# The toolkit that wholeop[cuda] has installed, or else the system's.
TOOLKIT ?= $(shell $(PYTHON) -c 'import nvidia.cu13 as c; print(c.__path__[0])' 2>/dev/null)
NVCC ?= $(firstword $(wildcard $(TOOLKIT)/bin/nvcc) nvcc)
ARCH ?= sm_90

libsoftcap.so: softcap.cu
	$(NVCC) -std=c++17 -O2 -arch=$(ARCH) -shared -Xcompiler -fPIC -o $@ $< \
		$(if $(wildcard $(TOOLKIT)/bin/nvcc),-L$(TOOLKIT)/lib) \
		-isystem "$$($(PYTHON) -c 'import wholeop; print(wholeop.include_dir())')"
