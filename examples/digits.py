"""The data of the loader examples: scikit-learn's handwritten digits. Prints a pinned reference.

python examples/digits.py ./store/digits
"""

import sys

import numpy as np
import pyarrow as pa
from sklearn.datasets import load_digits

import mldpfs

pixels, labels = load_digits(return_X_y=True)
vectors = pa.FixedSizeListArray.from_arrays((pixels / 16).astype(np.float32).ravel(), 64)
print(mldpfs.write({"id": np.arange(len(labels)), "pixels": vectors, "label": labels}, sys.argv[1], key="id"))
