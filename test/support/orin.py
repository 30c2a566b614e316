"""The system files of a Jetson Orin NX under JetPack 6, in its 15 W power mode: four of eight cores are online."""

CPU = "sys/devices/system/cpu"
CORE = """processor\t: {}
model name\t: ARMv8 Processor rev 1 (v8l)
BogoMIPS\t: 62.50
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp uscat
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd42
CPU revision\t: 1
"""
FILES = {
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64",
    "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\nCPU_ONLINE CORE_4 1\n< POWER_MODEL ID=2 NAME=15W >",
    "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
    "proc/cpuinfo": "\n".join(map(CORE.format, range(4))),
    "proc/device-tree/model": "NVIDIA Jetson Orin NX Engineering Reference Developer Kit",
    f"{CPU}/kernel_max": "255",
    f"{CPU}/possible": "0-7",
    f"{CPU}/present": "0-7",
    f"{CPU}/online": "0-3",
    f"{CPU}/offline": "4-7",
}
for core in range(4):
    FILES |= {
        f"{CPU}/cpu{core}/cpufreq/cpuinfo_max_freq": "1984000",
        f"{CPU}/cpu{core}/cpufreq/cpuinfo_min_freq": "115200",
        f"{CPU}/cpu{core}/topology/physical_package_id": "0",
        f"{CPU}/cpu{core}/topology/core_siblings_list": "0-3",
    }


def write(root):
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root
