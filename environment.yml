# For GPU nodes with a CUDA 13 driver. From this folder: conda env create -f environment.yml
name: eclad
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - .[cu13]
