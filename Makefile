PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# An image that matplotlib ships: Grace Hopper, by the US Navy, in the public domain.
PHOTO = $$($(BIN)/python -c "import matplotlib; print(matplotlib.get_data_path())")/sample_data/grace_hopper.jpg

.PHONY: demo test lint install head siglip

demo: install
	$(BIN)/mmrahp predict "$(PHOTO)" --out out/demo.jsonl --draw out
	@cat out/demo.jsonl

test: lint
	OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist loadfile
	if command -v nvidia-smi; then $(BIN)/pytest tests/test_cuda.py; fi

lint: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

install: .venv/.all

# Retrain owlvit_vrd's head on $MMRAHP_DATA/vrd, and print its table.
CONFIG ?= configs/rahp/owlvit_vrd_official.py
WORK = work_dirs/$(basename $(notdir $(CONFIG)))
head: install
	$(BIN)/python tools/train.py $(CONFIG) --work-dir $(WORK) --resume
	$(BIN)/python tools/publish.py "$$(cat $(WORK)/last_checkpoint)" $(WORK)/head.safetensors
	$(BIN)/python tools/results.py $(CONFIG) $(WORK)/head.safetensors

# Retrain siglip_corpus on the public files under $MMRAHP_DATA; see docs/model-card.md.
siglip: install
	$(BIN)/python tools/dataset_converters/relation_corpus.py
	$(BIN)/python tools/train.py configs/rahp/siglip_corpus.py --resume
	$(BIN)/python tools/publish.py "$$(cat work_dirs/siglip_corpus/last_checkpoint)" work_dirs/siglip_corpus/head.safetensors

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.all: setup.py $(wildcard requirements/*.txt) | $(BIN)/python
	$(BIN)/pip install --editable '.[all]'
	@# MMCV brings the cv2 that needs libGL; the headless one must be written over it.
	$(BIN)/pip install --force-reinstall --no-deps --requirement requirements/train.txt
	@touch $@

.venv/.tests: .venv/.all
	$(BIN)/pip install --requirement requirements/tests.txt
	@touch $@
