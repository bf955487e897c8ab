# conda env create -f environment.yml, in the checkout
name: kvforensics
channels:
  - conda-forge
dependencies:
  - python=3.11
  - cachetools>=5.3
  - charset-normalizer>=3.3
  - cryptography>=42
  - h5py>=3.12
  - ipympl>=0.9.7
  - itables>=2.9
  - jinja2>=3.1
  - jupyterlab>=4.2
  - loky>=3.4
  - markdown-it-py>=3
  - matplotlib-base>=3.9
  - ml_dtypes>=0.5
  - numba>=0.61
  - numpy>=2.0
  - nvidia-ml-py>=12.535.133
  - packaging>=23
  - pandas>=2.2
  - psutil>=6
  - prometheus_client>=0.20
  - pyarrow>=16
  - python-isal>=1.7
  - pytorch-cpu
  - pyyaml>=6
  - rapidfuzz>=3.9
  - tabulate>=0.9
  - tqdm>=4.66
  - wcwidth
  - pip
  - pip:
      - noto-cjk-sans-otc==0.0.1
      - transformers==5.27.1
      - --editable .
