"""Matching needs to a worker's capacity and GPUs."""

import pytest

from pools.capacity import gpu_matches
from skyweb.spec import parse_accelerator


@pytest.mark.parametrize(
    ("typed", "driver", "memory", "matches"),
    [
        ("h100", "NVIDIA H100 80GB HBM3", 79.6, True),
        ("A100-80GB", "NVIDIA A100-SXM4-80GB", 80, True),
        ("A100-80GB", "NVIDIA A100 80GB PCIe", 80, True),
        ("A100-80GB", "NVIDIA A100-SXM4-40GB", 40, False),
        ("a100-80gb", "A100", 80, True),
        ("A100", "NVIDIA A100-SXM4-40GB", 40, True),
        ("A10", "NVIDIA A100-SXM4-40GB", 40, False),
        ("A10", "NVIDIA A10G", 22.5, False),
        ("L4", "NVIDIA L40S", 45, False),
        ("T4", "Tesla T4", 15, True),
        ("RTX4090", "NVIDIA GeForce RTX 4090", 24, True),
        ("rtx-4090", "RTX4090", None, True),
        ("24GB+", "NVIDIA L4", 22.5, True),
        ("24GB+", "Tesla T4", 15, False),
        ("24GB", "NVIDIA H100 80GB HBM3", 79.6, False),
        ("24GB+", "A100-80GB", None, True),
        ("24GB+", "Mystery", None, False),
        ("nvidia:24GB+", "NVIDIA L4", 22.5, True),
        ("nvidia:24GB+", "AMD Instinct MI300X", 192, False),
        (":1", "Tesla T4", 15, True),
    ],
)
def test_gpus_match_as_people_type_them(typed, driver, memory, matches):
    assert gpu_matches(parse_accelerator(typed), driver, memory) is matches
