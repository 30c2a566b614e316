"""The facts that are read from a system's files."""

import pytest

from jsk_dl_perception.doctor.gather import read_host_facts
from support import orin


def facts_of_system(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return read_host_facts(root)


@pytest.mark.parametrize(("release", "jetpack"), [(32, 4), (35, 5), (36, 6), (38, 7)])
def test_a_jetson(tmp_path, release, jetpack):
    files = {
        "etc/nv_tegra_release": f"# R{release} (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64\n",
        "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
        "dev/nvmap": "",
    }
    facts = facts_of_system(tmp_path, files)
    assert (facts.l4t, facts.jetpack, facts.nvidia_hardware) == (f"{release}.4.3", jetpack, True)
    assert (facts.board, facts.device_files) == ("NVIDIA Jetson Orin Nano Developer Kit", {"/dev/nvmap": True})


@pytest.mark.parametrize(
    "line",
    [
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.183.01  Sun May 12 19:39:15 UTC 2024",
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  535.183.01  Release Build",
    ],
)
def test_a_container_on_a_host_with_a_driver(tmp_path, line):
    facts = facts_of_system(
        tmp_path, {".dockerenv": "", "proc/driver/nvidia/version": f"{line}\nGCC version:  12.3.0 \n"}
    )
    assert (facts.container, facts.driver, facts.nvidia_hardware, facts.jetpack) == (True, "535.183.01", True, None)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x030000\n"}, True),
        ({"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x060400\n"}, False),
        ({"sys/bus/pci/devices/1/vendor": "0x8086\n", "sys/bus/pci/devices/1/class": "0x030000\n"}, False),
        ({"proc/device-tree/model": "Raspberry Pi 4 Model B Rev 1.4\0"}, False),
        ({}, None),
    ],
)
def test_whether_there_is_an_nvidia_gpu(tmp_path, files, expected):
    assert facts_of_system(tmp_path, files).nvidia_hardware is expected


def test_an_orins_power_mode(tmp_path):
    facts = read_host_facts(orin.write(tmp_path))
    assert facts.offline_cores == "only cores 0-3 of 0-7 are online in power mode 15W (nvpmodel)"
    # A container has none of nvpmodel's files.
    (tmp_path / "var/lib/nvpmodel/status").unlink()
    assert read_host_facts(tmp_path).offline_cores.endswith("in this power mode (nvpmodel)")
