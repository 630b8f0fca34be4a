"""The text side of a CLIP or CoCa model: directions between prompts, and captions."""

import threading
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from datamodules.errors import InputError
from datamodules.extras import import_extra
from datamodules.images import Stimulus
from encoders.backbones import BackboneSpec, Precision, Tap
from encoders.backbones.open_clip_loader import load_open_clip_model
from encoders.backbones.tapping import OUTPUT
from encoders.features import FeaturePipeline

_MIN_TOKENS, _MAX_TOKENS = 5, 76


@dataclass
class Sampling:
    """Nucleus sampling settings for captions. The defaults are the DeepMeaning preprint's.

    Args:
        top_p: The cumulative probability of the most likely tokens, from which one is sampled.
        temperature: The softmax temperature. The released tool uses 1.5.
        repetition_penalty: The penalty on repeated tokens; 1 disables it.
        max_tokens: The maximum caption length, including the start and end tokens.
    """

    top_p: float = 0.05
    temperature: float = 1.0
    repetition_penalty: float = 2.0
    max_tokens: int = 30

    def __post_init__(self) -> None:
        if not (0 < self.top_p <= 1 and self.temperature > 0 and self.repetition_penalty > 0):
            raise InputError(f"{self} needs values above 0, and a top_p of at most 1.")
        if not _MIN_TOKENS < self.max_tokens <= _MAX_TOKENS:
            raise InputError(f"{self} needs max_tokens from {_MIN_TOKENS + 1} to {_MAX_TOKENS}.")


class LanguageModel:
    """An open_clip model, whose `pipeline` embeds images in the space of texts. Thread-safe."""

    def __init__(self, spec: BackboneSpec, precision: Precision = "auto") -> None:
        self.pipeline = FeaturePipeline([replace(spec, taps=[Tap(OUTPUT, "none")])], precision)
        self._backbone = self.pipeline.backbones[0]
        self._model, self._tokenizer = load_open_clip_model(self._backbone.spec)
        self._device, self._lock = torch.device("cpu"), threading.Lock()
        self.can_caption = hasattr(self._model, "generate")
        if self.can_caption:
            self._config_class = import_extra("transformers", "language").GenerationConfig

    def to(self, device: torch.device) -> None:
        """Move both towers to `device`."""
        self.pipeline.to(device)
        self._model.to(device)
        self._device = device

    @torch.no_grad()
    def compute_direction(self, towards: str, away_from: str) -> Tensor:
        """Return the (n_features,) unit vector between two prompts' embeddings, on the CPU."""
        tokens = self._tokenizer([towards, away_from]).to(self._device)
        end, start = self._model.encode_text(tokens, normalize=True).float().cpu()
        return normalize(end - start, dim=0)

    def generate_caption(self, image: Stimulus, sampling: Sampling, seed: int) -> str:
        """Sample one caption of `image`."""
        pixels = image.load_pixels(*self._backbone.pixel_format)[None].to(self._device)
        options = asdict(sampling)
        options |= {"max_length": options.pop("max_tokens"), "min_length": _MIN_TOKENS}
        # top_k=0 disables transformers' default limit of the 50 most likely tokens.
        config = self._config_class(do_sample=True, top_k=0, **options)
        devices = [self._device] if self._device.type == "cuda" else []
        # Sampling uses the global random generator.
        with self._lock, torch.random.fork_rng(devices):
            torch.manual_seed(seed)
            inputs = self._backbone.network.normalize_pixels(pixels)
            tokens = self._model.generate(inputs, generation_config=config).flatten().tolist()
        end_token = self._tokenizer.eot_token_id
        tokens = tokens[1 : tokens.index(end_token) if end_token in tokens else None]
        return str(self._tokenizer.decode(tokens)).strip()
