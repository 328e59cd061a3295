"""The device under test. `make test-gpu` sets it to cuda; the models that results are compared with stay on the CPU."""

import os

DEVICE = os.environ.get("TERCET_TEST_DEVICE", "cpu")
