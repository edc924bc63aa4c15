"""Pretrained weights from the Hugging Face hub or from a local directory."""

from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RevisionNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from yolonsa.errors import YolonsaError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
REVISIONS = {
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": "3b06466a5548c52b8b98822e1390987695fcbf82",
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": "c04b5193082a8d5b0c4856c7937384a48136c5de",
}


def format_error(error: BaseException) -> str:
    """Return the type and message of `error` and of its direct cause, on one line."""
    messages = (f"{type(item).__name__}: {item}" for item in (error, error.__cause__) if item)
    return " ".join(" Caused by ".join(messages).split())


def fetch_hub_file(repository: str, name: str, advice: str = "") -> Path:
    """Get one file of a model, at its revision in `REVISIONS` if it has one. A cached revision needs no request.

    Args:
        repository: A name on the hub, or a local directory.
        name: The file name.
        advice: Appended to the error message if the download fails.

    Returns:
        The local path. If the pinned revision cannot be downloaded, the path of a cached file of the main branch.
    """
    if Path(repository).is_dir():
        if not (Path(repository) / name).is_file():
            raise YolonsaError(f"The model directory {repository} has no {name}.")
        return Path(repository) / name
    revision = REVISIONS.get(repository)
    try:
        return _find_cached_file(repository, name, revision) or _download_file(repository, name, revision)
    except Exception as error:  # the hub client and its HTTP library have no common base class
        if revision and (cached := _find_cached_file(repository, name, None)):
            return cached
        raise YolonsaError(
            f"Cannot get the pretrained weights {repository} from huggingface.co ({format_error(error)}). "
            f"Check the name and the connection, or copy them into the Hugging Face cache. {advice}".strip()
        ) from error


def load_hub_weights(repository: str) -> dict[str, Tensor]:
    """Return the tensors in the model.safetensors of `repository`, downloading the file if it is not cached."""
    path = fetch_hub_file(repository, "model.safetensors")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise YolonsaError(f"{path} is corrupt ({format_error(error)}). Delete it to download it again.") from error


def select_tensors(weights: dict[str, Tensor], names: Iterable[str], repository: str) -> list[Tensor]:
    """Look up pretrained tensors.

    Args:
        weights: The result of `load_hub_weights`.
        names: The required tensors.
        repository: The model that an error message names.

    Returns:
        The tensors in the order of `names`.

    Raises:
        YolonsaError: If a tensor is missing.
    """
    try:
        return [weights[name] for name in names]
    except KeyError as error:
        raise YolonsaError(
            f"The pretrained weights {repository} lack the tensor {error}. Delete the file and download it again."
        ) from error


def load_timm_backbone(module: nn.Module, repository: str) -> None:
    """Load timm's `repository` into the torchvision backbone `module`, matching the tensors by their order."""
    import timm

    architecture = repository.split("/")[1].split(".")[0]
    names, initial = module.state_dict(), timm.create_model(architecture).state_dict()
    # BatchNorm's step counters are not weights, and older files omit them.
    counters = {name: tensor for name, tensor in initial.items() if name.endswith("num_batches_tracked")}
    tensors = select_tensors(counters | load_hub_weights(repository), list(initial)[: len(names)], repository)
    module.load_state_dict(dict(zip(names, tensors, strict=True)))


def _find_cached_file(repository: str, name: str, revision: str | None) -> Path | None:
    cached = try_to_load_from_cache(repository, name, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def _download_file(repository: str, name: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except RevisionNotFoundError:  # a mirror may serve only the main branch
        return Path(hf_hub_download(repository, name))
