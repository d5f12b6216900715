"""`python -m capsroute`: each back end, what it runs on, and why one is missing."""

import torch

from capsroute.backends import BACKENDS


def main() -> None:
    print(f"{'reference':10} available  PyTorch {torch.__version__}, any device")
    for name, backend in BACKENDS.items():
        missing = backend.missing()
        state = f"missing    {missing}" if missing else f"available  {backend.describe()}"
        print(f"{name:10} {state}")


if __name__ == "__main__":
    main()
