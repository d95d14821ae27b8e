PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-all test-gpu test-install lint reference peers tables

# `make tables DATA=FOLDER` needs the folders below in FOLDER, and some tests use them. Set EXPERIMENTS to run only some.
DATA ?= data
FOLDER_complete_journey := complete_journey
FOLDER_ten_seeds := complete_journey
FOLDER_kuairand := kuairand_pure
FOLDER_movielens_1m := ml-1m
FOLDER_movielens_1m_next := ml-1m
FOLDER_census := census_income_kdd
FOLDER_frappe := frappe
FOLDER_statics := statics
FOLDER_globo := globo
FOLDER_beauty := amazon_5core
FOLDER_beauty_baselines := amazon_5core
FOLDER_sports := amazon_5core
FOLDER_toys := amazon_5core
FOLDER_churn := kdd2009_balanced
FOLDER_appetency := kdd2009_balanced
FOLDER_upselling := kdd2009_balanced
FOLDER_bank := bank_marketing
EXPERIMENTS := leaderboard:frappe leaderboard:movielens_1m size:frappe \
	headline:complete_journey headline:kuairand attention:complete_journey attention:movielens_1m_next \
	design:complete_journey design:kuairand design:statics design:movielens_1m design:frappe design:census design:ten_seeds \
	experts:movielens_1m experts:census hashing:beauty control:simulator \
	next_item:beauty next_item:sports next_item:toys next_item:movielens_1m next_item:beauty_baselines \
	mrmr:synthetic mrmr:churn mrmr:appetency mrmr:upselling mrmr:bank

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements.txt -e .
	touch $@

demo: $(INSTALLED)
	$(BIN)/python run.py train --workdir=runs/demo --config.data.history_length=24 --config.train.epochs=3
	$(BIN)/python run.py evaluate --workdir=runs/demo

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not slow' --public_data="$(DATA)"

test-all: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --kills=50 --public_data="$(DATA)"

test-gpu: $(INSTALLED)
	JAX_PLATFORMS=cuda XLA_FLAGS=--xla_gpu_deterministic_ops=true $(BIN)/pytest -q -n auto --dist worksteal -m 'not slow' \
		tests/model tests/training tests/serving tests/evaluation tests/released --ignore=tests/training/test_cluster.py

test-install: $(INSTALLED)
	tests/install.sh

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(INSTALLED)
	$(BIN)/python docs/generate.py

peers: $(INSTALLED)
	$(BIN)/pip install --quiet -e '.[peers]'
	$(BIN)/pytest -q tests/model/test_peers.py
	$(BIN)/python run.py bench train --output=runs/bench
	$(BIN)/python run.py bench select --output=runs/bench

tables: $(addprefix table-,$(subst :,.,$(EXPERIMENTS)))

table-%: size = $(subst .,,$(suffix $*))
table-%: folder = $(FOLDER_$(size))
table-%: name = $(subst .,_,$*)
table-%: $(INSTALLED)
	$(BIN)/python run.py ablate --config=experiments/$(basename $*).py:$(size) --workdir=runs/$(name) \
		$(if $(folder),--data_dir="$(DATA)/$(folder)")
	mkdir -p experiments/results/$(name)
	cp runs/$(name)/results.json experiments/results/$(name)
