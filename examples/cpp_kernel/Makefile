# Builds libsoftcap.so for the wholeop that $(PYTHON) has installed.

PYTHON ?= python3
CXXFLAGS ?= -O2 -Wall -Wextra

libsoftcap.so: softcap.cpp
	$(CXX) -std=c++17 -shared -fPIC $(CXXFLAGS) -o $@ $< \
		-isystem "$$($(PYTHON) -c 'import wholeop; print(wholeop.include_dir())')"
