import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the test workers already fill the cores
