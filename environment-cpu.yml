# For machines without a GPU. From this folder: conda env create -f environment-cpu.yml
name: eclad-cpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - array-api-compat>=1.12
  - contourpy>=1.3
  - dask-core>=2025.1
  - distributed>=2025.1
  - filelock>=4.2
  - fsspec>=2025.1
  - jinja2>=3.1
  - lazy-loader>=0.4
  - matplotlib-base>=3.10
  - numba>=0.61
  - numpy>=2.1
  - pandas>=2.2
  - pillow>=11
  - psutil>=6
  - pycocotools>=2.0.8
  - pytorch-cpu>=2.11
  - pyyaml>=6
  - rich>=13
  - safetensors>=0.5
  - scikit-image>=0.24
  - scikit-learn>=1.5
  - scipy>=1.13
  - timm>=1.0.15
  - torchvision>=0.26
  - transformers>=5
  - typer>=0.16
  - zarr>=3.1.6,<4
  - pip
  - pip:
      - .
