"""The pretrained ResNets that can be asked for by name."""

from pathlib import Path

from jsk_dl_perception.models.catalog import Entry, fetch

# Each one's revision on the hub, and its checksum.
_PINS = {
    "resnet18": (
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "resnet34": (
        "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
        "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
    ),
    "resnet50": (
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}
BACKBONES = {
    name: Entry(
        name,
        summary=f"timm/{name}.a1_in1k, ImageNet",
        credit="Ross Wightman's timm",
        licence="Apache-2.0",
        url=f"https://huggingface.co/timm/{name}.a1_in1k/resolve/{revision}/model.safetensors",
        sha256=sha256,
        descriptor={"weights": f"{name}.a1_in1k.safetensors"},
    )
    for name, (revision, sha256) in _PINS.items()
}


def find_backbone(given: str | None) -> Path:
    """The file, which is downloaded if it is given by name."""
    return fetch(BACKBONES[given or "resnet18"]) if not given or given in BACKBONES else Path(given)
