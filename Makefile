PYTHON ?= python3
FRAMEWORKS = torch==2.13.0 tensorflow-cpu==2.22.0 paddlepaddle==3.3.1 jax==0.10.2 flax==0.12.8 optax==0.2.9

.PHONY: verify test test-full test-gpu bench clean

# Train in every framework and mode, and compare. Options go in ARGS, such as ARGS=--full.
verify: .venv/frameworks
	@.venv/bin/ampbridge verify $(ARGS)

# Every tox environment, two at a time. ARGS="-e torch,lint" selects some.
test: .venv/tox
	.venv/bin/tox run-parallel --parallel 2 --parallel-no-spinner $(ARGS)

# The same with the long combinations, and each framework's oldest and newest release. It needs micromamba.
test-full:
	AMPBRIDGE_THOROUGH=1 TOXENV=ALL $(MAKE) test

# Test and time on a CUDA GPU, with the torch and the JAX that PYTHON has. It installs nothing. See ARGS=--help.
test-gpu:
	@$(PYTHON) tools/gpu/check.py $(ARGS)

# Time ampbridge beside each framework's own AMP. ARGS="--backend torch --json FILE" narrows and saves it.
bench: .venv/frameworks .venv/rivals
	@.venv/bin/python benchmarks/run.py $(ARGS)

clean:
	rm -rf .venv .tox

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/frameworks: pyproject.toml Makefile | .venv/bin/python
	@echo "Installing PyTorch, TensorFlow, Paddle and JAX into .venv. This takes a few minutes, once."
	@.venv/bin/python tools/pip_install.py --quiet $(FRAMEWORKS) --editable . >.venv/install.log 2>&1 \
		|| { cat .venv/install.log; exit 1; }
	@touch $@

# The optimizers without master weights that the benchmarks compare with.
.venv/rivals: | .venv/frameworks
	@.venv/bin/python tools/pip_install.py --quiet --no-deps torchao==0.18.0 torch-optimi==0.3.3
	@touch $@

.venv/tox: | .venv/bin/python
	.venv/bin/python -m pip install --quiet "tox>=4.21"
	@touch $@
