"""torchdata's StatefulDataLoader resumes a StreamingDataset, given the same workers and ranks.

python examples/torch_stateful.py ./store/digits
"""

import sys
from itertools import islice

from torchdata.stateful_dataloader import StatefulDataLoader

from mldpfs.loaders.torch import StreamingDataset


def make_loader():
    return StatefulDataLoader(
        StreamingDataset(sys.argv[1], batch_size=32, shuffle=True), batch_size=None, num_workers=2
    )


if __name__ == "__main__":
    first, second = make_loader(), make_loader()
    before = sum(len(batch["id"]) for batch in islice(first, 10))
    second.load_state_dict(first.state_dict())
    print(f"{before} rows, then {sum(len(batch['id']) for batch in second)} more")
